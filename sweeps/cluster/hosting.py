"""How a host process starts, and how it ends: with every process that it started."""

import os
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from sweeps.cluster import settings
from sweeps.cluster.messages import Launch
from sweeps.system.credentials import scrub_output
from sweeps.system.environment import collect_rarely
from sweeps.system.processes import kill_session


def main(serve: Callable[[Connection, Launch], None]) -> NoReturn:
    collect_rarely()
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # workers may print any character
    scrub_output()
    driver = Connection(int(sys.argv[1]))
    os.set_inheritable(driver.fileno(), False)
    launch = driver.recv()
    then_end(lambda: serve(driver, launch), launch)


def then_end(action: Callable[[], None], launch: Launch) -> NoReturn:
    """Whatever ends `action`, the driver's death above all, ends every process of ours."""
    try:
        action()
    except (EOFError, BrokenPipeError, ConnectionResetError, SystemExit):
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        kill_session(os.getpid())
        settings.remove_temp(Path(launch.temp))
        os._exit(1)
