"""`python -m benchmarks [PART ...]` runs us and the peers side by side, and prints the tables."""

import argparse
import os

from sweeps.system.environment import NO_CALLS_HOME, ONE_THREAD, lent_home, use_threads

os.environ.update(NO_CALLS_HOME | ONE_THREAD, TF_CPP_MIN_LOG_LEVEL="2")
use_threads(1)


def main() -> None:
    with lent_home():  # these load TensorFlow, which must see the variables above
        from benchmarks import accuracy, references
        from benchmarks.tables import PARTS
        from benchmarks.targets import COST_PARTS, short
        from benchmarks.workloads import SIX_SETTINGS, WORKLOADS

    parts = PARTS | COST_PARTS
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"{', '.join(parts)} (default: all), short, or references to remake those"
    )
    parser.add_argument("--workload", action="append", choices=WORKLOADS, help="default: all")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*parts, "short", "references"}:
        parser.error(f"there is no part {', '.join(unknown)}")
    workloads = [WORKLOADS[name] for name in arguments.workload or WORKLOADS]
    for part in arguments.parts or parts:
        if part == "references":
            for workload in workloads if arguments.workload else (*workloads, *SIX_SETTINGS):
                references.make(accuracy.lab_of(workload))
        else:
            for table in parts.get(part, short)(workloads):
                print(f"{table}\n", flush=True)


main()
