"""Jobs on a Ray cluster, through its Jobs API."""

import contextlib
import logging
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from sweeps.cluster import settings
from sweeps.errors import InputError, SweepError
from sweeps.folder import State
from sweeps.system.credentials import public_uri, scrub

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
ADDRESS_VARIABLES = ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")
# The submitter's MLflow server, for a cluster that does not name the same one itself.
SUBMITTED_URI = "STABILITY_TRACKING_URI"
PROBE_SECONDS = 10.0
# A stopped job gets this long to copy its ledger to MLflow.
STOP_SECONDS = 20
_STATES = {
    "PENDING": State.QUEUED,
    "RUNNING": State.RUNNING,
    "SUCCEEDED": State.FINISHED,
    "STOPPED": State.INTERRUPTED,
    "FAILED": State.FAILED,
}
_HAS_RAY = "import importlib.util as u, sys; sys.exit(not (u.find_spec('ray') and u.find_spec('optuna')))"


def dashboard_address(given: str | None) -> str:
    address = given or next(filter(None, map(os.environ.get, ADDRESS_VARIABLES)), DEFAULT_ADDRESS)
    address = (address if "://" in address else f"http://{address}").rstrip("/")
    if not address.startswith(("http://", "https://")) or address != public_uri(address) or address == "http://auto":
        raise InputError(
            f"Cannot submit to {scrub(address)}. Give --address the Ray dashboard's, such as http://head:8265, "
            "and put its token in RAY_AUTH_TOKEN."
        )
    return address


def entrypoint(run_id: str) -> str:
    """The job's command. Ray does not say which Python it runs in, so the first one that has our libraries is used."""
    pythons = shlex.join(["python", "python3", sys.executable])
    return (
        f'for p in {pythons}; do "$p" -c "{_HAS_RAY}" 2>/dev/null && exec "$p" -m sweeps.job_driver ray {run_id}'
        "; done; echo 'Error: no Python on this node has stability-sweep. Install it on every node.'; exit 3"
    )


def runtime_env(tracking_uri: str, requirements: Sequence[str]) -> dict[str, Any]:
    """All of it but the working directory. Every user of the cluster can read it, so it holds no secret."""
    ours = {SUBMITTED_URI: public_uri(tracking_uri), "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}
    return {"env_vars": settings.EVERYWHERE | ours} | ({"pip": list(requirements)} if requirements else {})


class RayJobs:
    """A cluster's job server. Creating one checks that it answers and takes our token."""

    def __init__(self, address: str) -> None:
        self.address = address
        with self._explained():
            import requests

            requests.get(f"{address}/api/version", timeout=PROBE_SECONDS)  # Ray's client would wait for ever
            from ray.job_submission import JobSubmissionClient

            logging.getLogger("ray").setLevel(logging.ERROR)
            self._client = JobSubmissionClient(address)

    def submit(self, job_id: str, command: str, environment: dict[str, Any], working_directory: Path) -> None:
        with self._explained():
            whole = environment | {"working_dir": str(working_directory)}
            self._client.submit_job(submission_id=job_id, entrypoint=command, runtime_env=whole)

    def state(self, job_id: str) -> State | None:
        """None if the cluster does not know the job."""
        with self._explained():
            try:
                return _STATES[self._client.get_job_status(job_id).value]
            except RuntimeError as error:
                if "404" not in str(error):
                    raise
                return None

    def logs(self, job_id: str) -> str:
        """What the job printed, or why it never started."""
        with self._explained():
            job = self._client.get_job_info(job_id)
            never_started = job.status.value == "FAILED" and job.driver_exit_code is None
            return scrub(f"{job.message}\n" if never_started else self._client.get_job_logs(job_id))

    def stop(self, job_id: str) -> None:
        with self._explained():
            self._client.stop_job(job_id)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        """Ray's client takes its token from the environment, and prefers an address there to the one it is given."""
        saved = dict(os.environ)
        os.environ.update(settings.users_token())
        for name in ADDRESS_VARIABLES:
            os.environ.pop(name, None)
        try:
            yield
        except Exception as error:
            if type(error).__name__ == "AuthenticationError":
                raise InputError(
                    f"The Ray cluster at {self.address} wants another token. Put its own in RAY_AUTH_TOKEN."
                ) from None
            if isinstance(error, OSError):
                hint = " Its port is usually 8265." if urlsplit(self.address).netloc.endswith(":6379") else ""
                raise SweepError(
                    f"No Ray dashboard answers at {self.address}. Check the address, and that the cluster is up.{hint}"
                ) from None
            raise SweepError(f"The Ray cluster at {self.address} refused: {scrub(str(error))}") from None
        finally:
            os.environ.clear()
            os.environ.update(saved)
