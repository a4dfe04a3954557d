"""This machine's GPUs, as far as they can be seen without Ray or TensorFlow."""

import os
import shutil
import subprocess
from pathlib import Path

from sweeps.cluster.settings import cards_are_hidden

SMI_SECONDS = 60.0
# A machine without any of these has no card that Ray would find: NVIDIA's, one under WSL, or AMD's.
DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


def free_memory() -> list[int]:
    """The free MiB of each card that `nvidia-smi` lists."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits"]
    done = subprocess.run(query, capture_output=True, text=True, timeout=SMI_SECONDS)
    # Some cards give no figure, and print `[N/A]`.
    return [int(line) if line.isdecimal() else 0 for line in done.stdout.splitlines()] if not done.returncode else []


def visible_cards() -> list[str] | None:
    """The cards that a process of ours would see. None if there may be some that `nvidia-smi` does not list."""
    if cards_are_hidden():
        return []
    if not (count := len(free_memory())):
        return None if any(Path(file).exists() for file in DRIVER_FILES) else []
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [card.strip() for card in named.split(",")] if named else list(map(str, range(count)))
