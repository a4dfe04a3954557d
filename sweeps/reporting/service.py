"""The publishing process: open the sweep's MLflow run at once, and fill it when the driver says so."""

import sys
from pathlib import Path

from sweeps.reporting.publish import publish_sweep, write_report
from sweeps.reporting.tracking import open_run


def main(folder: Path) -> None:
    client, run_id = open_run(folder)
    if sys.stdin.readline():
        write_report(folder)
        publish_sweep(client, run_id, folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
