"""Find the lines of a script that set its learning rate and batch size, so that the answer can name them."""

import ast
import contextlib
import linecache
import os
import re
from collections.abc import Iterator, Sequence

from stability import Settings
from sweeps.tasks import Place, ScriptPlaces
from sweeps.training.model.fit_call import FitCall, Frame

# A number is taken for a setting only on a line, or after a flag, that names it so.
RATE_WORDS = re.compile(r"(?<![a-z])lr(?![a-z])|learning.?rate", re.IGNORECASE)
BATCH_WORDS = re.compile(r"batch.?size|\.batch\(|(?<![a-z])(bs|batch)(?![a-z(])", re.IGNORECASE)


def places_of(call: FitCall, own: Settings, args: Sequence[str], *, constant_rate: bool) -> ScriptPlaces:
    rate = _number(call, args, own.learning_rate, RATE_WORDS, call.optimizer_line) if constant_rate else None
    return ScriptPlaces(
        model_name=call.model_name,
        data_name=call.data_name,
        fit=_line(call.fit_line),
        optimizer=_line(call.optimizer_line),
        rate=rate,
        batch=_number(call, args, own.batch_size, BATCH_WORDS, None),
    )


def _line(frame: Frame | None) -> Place | None:
    return frame and Place(where=_where(frame.filename, frame.lineno or 0), before=frame.line or "")


def _where(file: str, line: int) -> str:
    return f"{os.path.basename(file)}, line {line}"  # noqa: PTH119 - a notebook's cell is no path


def _number(
    call: FitCall, args: Sequence[str], value: float, words: re.Pattern[str], also: Frame | None
) -> Place | None:
    """The argument with this value, or else the one literal. Where several would do, none is named."""
    for flag, given in re.findall(r"(-[\w-]+)[=\0]([^\0]+)", "\0".join(args)):
        with contextlib.suppress(ValueError):
            if words.search(flag) and float(given) == value:
                return Place(where="the command line", before=f"{flag} ", after="")
    found = []
    for file in call.files:
        lines = linecache.getlines(file)
        tree = ast.parse("".join(lines))
        for statement in (
            node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.AnnAssign | ast.Expr | ast.Return)
        ):
            for node, label in _labelled_numbers(statement, ""):
                made_here = also and (file, node.lineno) == (also.filename, also.lineno) and not label
                if node.value == value and (words.search(label) or made_here):
                    line = lines[node.lineno - 1].encode()
                    before, after = (
                        line[: node.col_offset].decode().lstrip(),
                        line[node.end_col_offset :].decode().rstrip(),
                    )
                    found.append(Place(where=_where(file, node.lineno), before=before, after=after))
    return found[0] if len(found) == 1 else None


def _labelled_numbers(node: ast.AST, label: str) -> Iterator[tuple[ast.Constant, str]]:
    """Each number that stands alone, with its name: a variable, a keyword, a key, a flag or a method."""
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield node, label
    elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        yield from _labelled_numbers(
            node.value, ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
        )
    elif isinstance(node, ast.Dict):
        for key, item in zip(node.keys, node.values, strict=True):
            yield from _labelled_numbers(item, ast.unparse(key) if key else "")
    elif isinstance(node, ast.Call):
        flags = " ".join(
            one.value for one in node.args[:2] if isinstance(one, ast.Constant) and isinstance(one.value, str)
        )
        method = f".{node.func.attr}(" if isinstance(node.func, ast.Attribute) and node.func.attr == "batch" else ""
        yield from _labelled_numbers(node.func, "")
        for argument in node.args:
            yield from _labelled_numbers(argument, flags or method)
        for keyword in node.keywords:
            yield from _labelled_numbers(keyword.value, flags if keyword.arg == "default" else keyword.arg or "")
    elif not isinstance(node, ast.BinOp):
        for child in ast.iter_child_nodes(node):
            yield from _labelled_numbers(child, "")
