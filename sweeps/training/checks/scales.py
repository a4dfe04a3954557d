"""What the control's gauges show: logits and probabilities mixed up, and unscaled inputs or targets."""

from collections.abc import Iterator

import numpy as np

from stability.diagnosis import Code, Finding
from sweeps.training.checks import graphs
from sweeps.training.checks.control import Control
from sweeps.training.checks.gauges import DENSE_ENTROPY, SPARSE_ENTROPY, Gauge, Kind

# Initializers assume values of about 1. Raw 8-bit pixels are far above this root mean square; counts to 16 are not.
UNSCALED_SIZE = 20.0
# Targets are unscaled only if the outputs start this many times smaller, so the model does not rescale them.
OUTPUT_GAP = 10.0
# Under any regression loss, such a gap costs at least this share of the targets' size. Packed or masked ones do not.
LOSS_SHARE = 0.25
# Rounding in half precision leaves a probability this far outside 0 to 1.
PROBABILITY_TOLERANCE = 0.01


def _usual(values: list[float]) -> float:
    known = [value for value in values if not np.isnan(value)]
    return float(np.median(known)) if known else np.nan


def unscaled(control: Control) -> Iterator[Finding]:
    for (kind, place), values in control.gauges.items():
        if not UNSCALED_SIZE < (size := _usual(values)) < np.inf:
            continue
        if kind is Kind.INPUT_SIZE:
            yield Finding(
                code=Code.UNSCALED_INPUT,
                message=f"The inputs reach layer {place} unscaled, so only a tiny rate may be stable.",
                evidence=f"Their root mean square is {size:.3g}; initializers assume about 1.",
                remedy="Standardize each feature, or start the model with a `Normalization` or `Rescaling` layer.",
                curable=True,
                layer=place,
            )
        elif kind is Kind.TARGET_SIZE:
            outputs, loss = _usual(control.gauges[Gauge(Kind.OUTPUT_SIZE, place)]), _usual(control.losses)
            if size > OUTPUT_GAP * outputs and loss > LOSS_SHARE * size:
                yield Finding(
                    code=Code.UNSCALED_TARGET,
                    message=f"The targets of the loss {place} are unscaled, so only a tiny rate may be stable.",
                    evidence=f"Their root mean square is {size:.3g}, and that of the outputs {outputs:.3g}.",
                    remedy="Standardize the targets, and undo that on the predictions.",
                    curable=True,
                )


def mixed_up(control: Control) -> Iterator[Finding]:
    traced = control.step.traced
    # These losses divide the outputs by their sum, so any positive ones will do.
    normalizing = {call.name for call in (traced.calls if traced else ()) if call.formula.startswith("categorical")}
    for (kind, place), values in control.gauges.items():
        if kind is not Kind.LOWEST_PROBABILITY:
            continue
        low, high = np.fmin.reduce(values), np.fmax.reduce(control.gauges[Gauge(Kind.HIGHEST_PROBABILITY, place)])
        if low < -PROBABILITY_TOLERANCE or (high > 1 + PROBABILITY_TOLERANCE and place not in normalizing):
            yield Finding(
                code=Code.LOGITS_AS_PROBABILITIES,
                message=f"The loss {place} takes probabilities, and the model gives it logits. "
                "It clips them to between 0 and 1, and what is clipped has no gradient.",
                evidence=f"The model's outputs run from {low:.3g} to {high:.3g}.",
                remedy="Give the loss `from_logits=True`, or end the model in a softmax or sigmoid.",
                curable=False,
            )
    if traced is None:
        return
    logits = [op.inputs[0] for op in traced.ops if op.type in (SPARSE_ENTROPY, DENSE_ENTROPY)]
    logits += [call.outputs for call in traced.calls if call.from_logits]
    for op in dict.fromkeys(map(graphs.producer, logits)):
        if op.type in ("Softmax", "Sigmoid"):
            layer = control.step.names.layer_of(op)
            yield Finding(
                code=Code.PROBABILITIES_AS_LOGITS,
                message="The loss takes logits, and the model gives it probabilities. Keras undoes that only when "
                "the activation is the very last operation; otherwise it acts twice and the loss stays high.",
                evidence=f"The loss is given the output of {op.type}" + (f" in layer {layer}." if layer else "."),
                remedy=f"Remove the final {op.type.lower()}, or use a loss with `from_logits=False`.",
                curable=True,
                layer=layer,
                operation=op.type,
            )
