"""A sweep on disk: its paths, ledger, lock and table of bursts."""

from sweeps.folder.facts import Facts, State
from sweeps.folder.ledger import Ledger, facts_in, new_ledger
from sweeps.folder.paths import RUNS, Location, SweepFolder, slug, write_whole
from sweeps.folder.record import Record, settled

__all__ = ["RUNS", "Facts", "Ledger", "Location", "Record", "State", "SweepFolder"]
__all__ += ["facts_in", "new_ledger", "settled", "slug", "write_whole"]
