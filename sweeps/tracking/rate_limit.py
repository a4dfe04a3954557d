"""Repeat a request that MLflow's server turned away with status 429.

MLflow has one number of retries for all failures. We keep that at zero, since a server that is down must not block, and
a request whose answer was lost may have made a run already. One that was turned away did nothing, and can be repeated.
"""

from http import HTTPStatus
from typing import Any

from mlflow.utils import request_utils
from urllib3.util import Retry

# MLflow's own default. The pauses double, and add up to four minutes, unless the server names them.
BUSY_RETRIES = 7


class _PatientWhenBusy(Retry):
    def increment(self, *arguments: Any, **keywords: Any) -> Any:
        response = keywords.get("response")
        busy = response is not None and response.status == HTTPStatus.TOO_MANY_REQUESTS
        free = busy and len(self.history) < BUSY_RETRIES
        left = self.new(total=(self.total or 0) + free, status=(self.status or 0) + free)
        return Retry.increment(left, *arguments, **keywords)


def wait_out_rate_limits() -> None:
    """Only for a process that is ours, and before its first request: MLflow keeps its sessions."""
    vars(request_utils)["Retry"] = _PatientWhenBusy
