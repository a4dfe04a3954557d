"""Tell an error from a workload's own guard against NaN, which is a measurement, from a crash."""

import re

# Whatever their text, these are about files, names, types, memory or the user's input. Subclasses count too.
CRASHES = {
    *("OSError", "LookupError", "ImportError", "AttributeError", "NameError", "TypeError", "SyntaxError"),
    *("UnicodeError", "NotImplementedError", "SubprocessError", "MemoryError", "OutOfMemoryError", "InputError"),
    *("NotFoundError", "PermissionDeniedError", "DataLossError", "ResourceExhaustedError", "UnimplementedError"),
}
# The parts of a message that only quote something.
QUOTATIONS = re.compile(
    r"""
    ^([ \t]*)File\ ".*",\ line\ \d+.*(\n\1[ \t]+\S.*)*  # a stack's frame, with its source line
    | Arguments\ received\ by[\s\S]*                    # what Keras adds to a layer's error
    | (?<!\w)(['"`]).*?\3(?!\w)                         # a name or a key
    | (?<!\S)\S*[/\\]\S*                                # a path
    """,
    re.MULTILINE | re.VERBOSE,
)
_END = r"(?![\w=-]|\.\w)"
_NAN = rf"(?<![\w.-])[+-]?(nans?|infs?|infinity|non-?finite){_END}"
_NOT_FINITE = rf"({_NAN}|(infinite|not finite|no longer finite){_END})"
_QUANTITY = (
    r"\b(\w+_)?(loss(es)?|cost|objective|grad(ient)?s?([ _]norms?)?|weights|param(eter)?s|logits|activations?"
    rf"|outputs?|predictions?|tensors?|arrays?){_END}"
)
_BECAME = r"(is|are|was|were|became|becomes?|went|gone|turned|reached|to)"
# A bare word is not enough, since options and labels are called "inf" and "nan" too.
GUARD_PHRASES = re.compile(
    "|".join(
        [
            rf"{_QUANTITY}( [\w.+-]+){{0,4}} {_BECAME} {_NOT_FINITE}",  # The loss at step 3 is NaN
            rf"\b(\w+_)?(loss|cost|grad(ient)?s?([ _]norm)?)( ?[=:] ?| )(\w*\()?{_NOT_FINITE}",  # loss=nan
            rf"{_NOT_FINITE} ((\w+ )?{_QUANTITY}|values? in\b|in the {_QUANTITY})",  # non-finite gradient
            rf"{_NAN}( values?)? (detected|encountered|found|occurred)\b",
            rf"\b(contains?|had|detected|encountered|found|produced|returned) {_NAN}",  # Tensor had NaN values
            rf"\b(diverged|exploded|blew up)\b.*{_NAN}",
            rf"\A{_NOT_FINITE}([.!]*\Z| at (step|epoch|iteration)\b)",
        ]
    ),
    re.IGNORECASE,
)
# Guards write "NaN/Inf", which is no path, and Keras sets a layer's error in bold.
DECORATIONS = re.compile(r"(?<=\bnan)/inf\b|(?<=\binf)/nan\b|\x1b\[\d+m", re.IGNORECASE)


def reports_non_finite(error: BaseException) -> bool:
    """Whether a guard such as `check_numerics` raised on meeting NaN or infinity. In doubt it is a crash."""
    if CRASHES & {kind.__name__ for kind in type(error).__mro__}:
        return False
    return bool(GUARD_PHRASES.search(QUOTATIONS.sub("_", DECORATIONS.sub("", str(error).strip()))))
