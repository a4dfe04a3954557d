"""How well the boundary's risks held on bursts that it was not fitted to."""

import itertools
from dataclasses import dataclass

import numpy as np

from stability.space import Floats
from stability.stored import Stored

# The first bin is the one that "safe" rests on, so it ends at the default risk.
BIN_EDGES = (0.0, 0.05, 0.25, 0.5, 0.75, 0.95, 1.0 + 1e-9)


@dataclass(frozen=True, kw_only=True)
class RiskBin:
    """Held-out bursts whose predicted risk lay between `low` and `high`."""

    low: float
    high: float
    bursts: int
    diverged: int
    predicted: float


@dataclass(frozen=True, kw_only=True)
class Calibration(Stored):
    """Cross-validated scores. `base_brier` is what always predicting the overall share would score."""

    brier: float
    base_brier: float
    bins: tuple[RiskBin, ...]

    @classmethod
    def of(cls, risks: Floats, diverged: Floats) -> "Calibration":
        bins = [
            RiskBin(
                low=low,
                high=min(high, 1.0),
                bursts=int(inside.sum()),
                diverged=int(diverged[inside].sum()),
                predicted=float(risks[inside].mean()),
            )
            for low, high in itertools.pairwise(BIN_EDGES)
            if (inside := (risks >= low) & (risks < high)).any()
        ]
        brier = float(np.mean(np.square(risks - diverged)))
        return cls(brier=brier, base_brier=float(np.var(diverged)), bins=tuple(bins))
