"""`bursts.csv`: one row per burst, for people and spreadsheets."""

import csv
import io
from collections.abc import Sequence

from stability.settings import SETTING_NAMES, WARMUP, Arguments
from sweeps.folder.paths import SweepFolder, write_whole
from sweeps.folder.record import Record

# A spreadsheet runs a cell that starts with one of these as a formula.
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def row_of(record: Record) -> dict[str, float | str | None]:
    burst, observation = record.burst, record.observation
    return {
        "burst": burst.number,
        "phase": burst.phase.value,
        **{name: burst.settings.get(name) for name in SETTING_NAMES},
        "seed": burst.seed,
        "outcome": record.outcome.value,
        "steps": record.steps_run,
        "failure_step": record.failure_step,
        "failure_site": record.failure_site,
        "start_loss": observation.start_loss,
        "final_loss": observation.final_loss,
        "constant_loss": observation.constant_loss,
        "clipped_share": record.clipped_share,
        "mode": burst.mode,
        "seconds": round(record.seconds, 4),
        "worker": record.worker,
        "error": record.failure.message if record.failure else None,
        WARMUP.name: burst.settings.warmup_steps,
        "planned_steps": burst.steps,
        "length": "short" if observation.is_short else "full",
        **Arguments(burst.settings.optimizer).named(),
    }


def write_table(folder: SweepFolder, records: Sequence[Record]) -> None:
    write_whole(folder.table, table_text(records))


def table_text(records: Sequence[Record]) -> str:
    rows = [row_of(record) for record in records]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows(rows[:1])
    for row in rows:
        row |= {name: row[name] or "off" for name in SETTING_NAMES}
        writer.writerow(
            f"'{v}" if isinstance(v, str) and v.lstrip(" ").startswith(FORMULA_STARTS) else v for v in row.values()
        )
    return text.getvalue()
