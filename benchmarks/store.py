"""Keeps finished measurements, so that a long benchmark can stop and go on. Delete the folder to measure anew."""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sweeps.folder import write_whole

FOLDER = Path(os.environ.get("BENCHMARK_RESULTS", "benchmark-results"))


def measured(name: str, measure: Callable[[], Any]) -> Any:
    path = FOLDER / f"{name}.json"
    if not path.is_file():
        FOLDER.mkdir(parents=True, exist_ok=True)
        started = time.monotonic()
        write_whole(path, json.dumps(measure()))
        print(f"Measured {name} in {time.monotonic() - started:.0f} s.", file=sys.stderr)
    return json.loads(path.read_text())
