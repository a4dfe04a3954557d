"""Repeat a request that MLflow's server turned away with status 429.

MLflow has one number of retries for all failures. We keep that at zero, since a server that is down must not block, and
a request whose answer was lost may have made a run already. One that was turned away did nothing, and can be repeated.
"""

from http import HTTPStatus
from typing import Any

from urllib3.util import Retry

# MLflow's own default. The pauses double, and add up to four minutes, unless the server names them.
BUSY_RETRIES = 7

_increment = Retry.increment


def _increment_unless_busy(retry: Retry, *arguments: Any, **keywords: Any) -> Retry:
    response = keywords.get("response")
    if response is not None and response.status == HTTPStatus.TOO_MANY_REQUESTS and len(retry.history) < BUSY_RETRIES:
        retry = retry.new(total=(retry.total or 0) + 1, status=(retry.status or 0) + 1)
    return _increment(retry, *arguments, **keywords)


def wait_out_rate_limits() -> None:
    """Only for a process that is ours. MLflow has several kinds of `Retry`, so the change is made to their base."""
    Retry.increment = _increment_unless_busy  # type: ignore[method-assign, assignment]
