"""Name the kind of arithmetic that made a non-finite value, and its remedy."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from stability.diagnosis import Code
from sweeps.training.checks import graphs
from sweeps.training.checks.origin import Origin

HALF = np.finfo(np.float16)
# For operations that are singular at 0: their name in words, and which input must not be 0.
LOGS = {"Log": ("log", 0), "Log1p": ("log1p", 0), "Xlogy": ("xlogy", 1)}
ROOTS = {"Sqrt": ("sqrt", 0), "Rsqrt": ("rsqrt", 0), "Pow": ("a power", 0), "EuclideanNorm": ("a norm", 0)}
DIVISIONS = {"RealDiv": ("a division", 1), "Div": ("a division", 1), "Reciprocal": ("a reciprocal", 0)}
# An epsilon is added or clipped to by one of these, at most EPSILON_DEPTH operations before it is needed.
GUARDS = {"AddV2", "Add", "Maximum", "Minimum", "ClipByValue"}
EPSILON_DEPTH = 3


@dataclass(frozen=True)
class Cause:
    code: Code
    what: str  # completes "... is not finite, because"
    remedy: str


def cause_of(origin: Origin) -> Cause | None:
    """None where the operation is of no known kind."""
    op = origin.op
    if op in [tensor.op for tensor in origin.replay.traced.inputs]:
        code = Code.NON_FINITE_INPUT if op not in origin.replay.traced.targets else Code.NON_FINITE_TARGET
        return Cause(code, "the data itself holds NaN or Inf", "Drop those rows, or fill in the values.")
    if op.name.startswith(graphs.OWN_SCOPE):
        return Cause(
            Code.NON_FINITE_GRADIENT,
            "a gradient is so large that its square overflows, as it will in the norm and in Adam's state",
            "Look for huge values in those rows, and scale or clip them before the model.",
        )
    singular = _singular(origin)
    if _hidden(origin):
        what = singular.what.partition(". ")[0] if singular else f"{op.type} is not finite"
        return Cause(
            Code.UNSELECTED_BRANCH,
            f"in the unselected branch of a `where`, which the gradient still passes through, {what}",
            "Make the branch's input safe too: `safe = where(ok, x, 1.0)`, then `where(ok, f(safe), 0.0)`.",
        )
    if singular:
        return singular
    if op.type == "Mean" and not np.size(origin.replay.value(op.inputs[0])):
        return Cause(
            Code.DIVISION_BY_ZERO,
            "a mean is taken of nothing, as under an empty mask or with no positives",
            "Use `sum(x) / maximum(count, 1)` in place of the mean.",
        )
    if origin.tensor.dtype == tf.float16:
        given = [
            value for one in origin.tensor.op.inputs if np.size(value := origin.replay.value(one)) and value is not None
        ]
        size = f" (its inputs reach {max(np.abs(value).max() for value in given):.3g})" if given else ""
        return Cause(
            Code.FLOAT16_OVERFLOW,
            f"{'a constant' if op.type == 'Const' else op.type} overflows float16, which ends at 65,504{size}",
            'Scale the values down, give that layer `dtype="float32"`, or use `mixed_bfloat16`.',
        )
    return None


def _hidden(origin: Origin) -> bool:
    outputs = origin.replay.value(origin.op.outputs[0])
    return np.shape(outputs) == origin.places.shape and origin.replay.hidden_by_where(origin.op, origin.places)


def _singular(origin: Origin) -> Cause | None:
    """The cause, if a log, a root or a division met 0 or a value outside its domain."""
    op = origin.op
    if op.type not in (singular := LOGS | ROOTS | DIVISIONS):
        return None
    name, index = singular[op.type]
    values = origin.operand(index) + (op.type == "Log1p")
    zero, negative = (values == 0).any(), op.type not in DIVISIONS and (values < 0).any()
    if op.type == "Pow" and not zero and not origin.replay.has_nan(origin.tensor):
        return None
    half = origin.tensor.dtype == tf.float16
    if (
        half
        and not negative
        and (np.abs(values) < HALF.smallest_normal).any()
        and _lost_epsilon(origin, op.inputs[index])
    ):
        return Cause(
            Code.FLOAT16_EPSILON,
            f"the epsilon that should keep {name} away from 0 is too small for float16",
            "Compute that part in float32, or use an epsilon of at least 1e-3.",
        )
    if not (zero or negative):
        return None
    value = f"{values.min():.3g}" if negative else "0"
    source, fix_data = _source(origin, op.inputs[index])
    if op.type in LOGS:
        remedy = "Use `log(maximum(x, 1e-7))`; for a cross-entropy, use Keras's with `from_logits=True`."
        return Cause(Code.LOG_OF_ZERO, f"{name} is taken of {value}{source}", fix_data + remedy)
    if op.type in ROOTS:
        slope = ", where its slope is infinite" if origin.backward and not negative else ""
        remedy = "Keep the argument above 0 inside the root: `sqrt(maximum(x, 0) + 1e-7)`."
        return Cause(Code.SQRT_AT_ZERO, f"{name} is taken of {value}{slope}{source}", fix_data + remedy)
    remedy = "Guard the denominator: `x / maximum(count, 1)`, or `ops.divide_no_nan`."
    return Cause(Code.DIVISION_BY_ZERO, f"{name} has the denominator 0{source}", fix_data + remedy)


def _source(origin: Origin, operand: Any) -> tuple[str, str]:
    """What the offending value is, as far as the graph tells, and the remedy that lies in the data."""
    data = [tensor.op for tensor in origin.replay.traced.inputs]
    sources = graphs.value_sources(operand)
    summed = graphs.producer(operand).type in ("Sum", "Mean", "Size")
    if sources and all(source in data for source in sources):
        kind = ""
        if summed:
            kind = ": a sum over an empty mask, or a count of no positives"
        elif all(source in origin.replay.traced.targets for source in sources):
            kind = ": a box of zero size, for example"
        return f". That value comes from the data alone{kind}", "Drop or repair those rows, or change the formula. "
    return (". That value is a sum of zeros, as under an empty mask" if summed else ""), ""


def _lost_epsilon(origin: Origin, operand: Any) -> bool:
    """Whether a constant that guards the operand is 0 or nearly so in float16, or has rounded to 1 from below."""
    front = [operand]
    for _ in range(EPSILON_DEPTH):
        ops = [graphs.producer(tensor) for tensor in front]
        front = [tensor for op in ops for tensor in op.inputs]
        for op in (op for op in ops if op.type in GUARDS):
            for tensor in op.inputs:
                value = origin.replay.value(tensor)
                constant = graphs.producer(tensor).type == "Const" and np.size(value) == 1 and value is not None
                if constant and (abs(value) < HALF.smallest_normal or (op.type == "Minimum" and value == 1)):
                    return True
    return False
