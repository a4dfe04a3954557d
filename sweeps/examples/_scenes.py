"""Generated pictures for the vision examples: one coloured rectangle on noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np

SIDE = 16
KINDS = 3


@dataclass(frozen=True, kw_only=True)
class Scenes:
    images: Any  # (count, SIDE, SIDE, 3)
    kinds: Any  # 0 to KINDS - 1, which is also the rectangle's colour channel
    boxes: Any  # centre x, centre y, width and height, as shares of the side
    masks: Any  # (count, SIDE, SIDE), true inside the rectangle


def scenes(count: int = 512, *, empty_share: float = 0.0) -> Scenes:
    """The same pictures on every call. In about `empty_share` of them the rectangle is missing."""
    random = np.random.default_rng(0)
    kinds = random.integers(0, KINDS, count)
    sizes = random.integers(4, 11, (count, 2))
    starts = random.integers(0, SIDE - sizes + 1)
    inside = (np.arange(SIDE) >= starts[..., None]) & (np.arange(SIDE) < (starts + sizes)[..., None])
    masks = inside[:, 1, :, None] & inside[:, 0, None, :] & (random.random(count) >= empty_share)[:, None, None]
    images = random.normal(0, 0.2, (count, SIDE, SIDE, 3)) + masks[..., None] * np.eye(3)[kinds][:, None, None]
    boxes = np.concatenate([starts + sizes / 2, sizes], axis=1) / SIDE
    return Scenes(images=images.astype("float32"), kinds=kinds, boxes=boxes.astype("float32"), masks=masks)
