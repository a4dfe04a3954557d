"""Keep tokens and passwords out of everything that we print, store or upload."""

import os
import re
import sys
from pathlib import Path
from typing import Any, TextIO
from urllib.parse import unquote

HIDDEN = "***"
SECRET_VARIABLES = (
    "RAY_AUTH_TOKEN",
    "MLFLOW_TRACKING_PASSWORD",
    "MLFLOW_TRACKING_TOKEN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "PGPASSWORD",
)
# A shorter value is also an ordinary word or number, and hiding it everywhere would garble the text.
MIN_SECRET_LENGTH = 8

_LOGIN = re.compile(r"(?<=://)([^/\s]*)@")
_QUERY_SECRET = re.compile(r"(?<=[?&;])(?:password|passwd|pwd|token|access_token)=([^&;\s]*)[&;]?", re.IGNORECASE)


def public_uri(uri: str) -> str:
    """A URI without its user name, password or token."""
    return _QUERY_SECRET.sub("", _LOGIN.sub("", uri)).rstrip("?&")


def login_of(uri: str) -> tuple[str, str] | None:
    """The user name and password that a URI holds."""
    if (found := _LOGIN.search(uri)) is None:
        return None
    user, _, password = found[1].partition(":")
    return unquote(user), unquote(password)


def ray_token_file() -> Path:
    return Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or Path.home() / ".ray" / "auth_token")


def known_secrets() -> list[str]:
    """The tokens and passwords that this process was given."""
    found = [os.environ.get(name, "") for name in SECRET_VARIABLES]
    found.append((login_of(os.environ.get("MLFLOW_TRACKING_URI", "")) or ("", ""))[1])
    if os.access(ray_token_file(), os.R_OK):
        found.append(ray_token_file().read_text(errors="replace").strip())
    return [secret for secret in found if len(secret) >= MIN_SECRET_LENGTH]


def scrub(text: str, secrets: list[str] | None = None) -> str:
    """Text without the known secrets, and without the login of any URI."""
    for secret in known_secrets() if secrets is None else secrets:
        text = text.replace(secret, HIDDEN)
    return _QUERY_SECRET.sub(HIDDEN, _LOGIN.sub(f"{HIDDEN}@", text))


class _Scrubbed:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._secrets = known_secrets()

    def write(self, text: str) -> int:
        return self._stream.write(scrub(text, self._secrets) if isinstance(text, str) else text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def scrub_output() -> None:
    """From now on, scrub whatever this process prints."""
    sys.stdout, sys.stderr = _Scrubbed(sys.stdout), _Scrubbed(sys.stderr)
