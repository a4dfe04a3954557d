import pytest

from sweeps.answer.summary import Section


@pytest.fixture(autouse=True)
def _unpublished(tmp_path, monkeypatch):
    """Publishing takes a process of its own, and test_command.py covers it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sweeps.watching.recorder.Recorder._publish", lambda *_: Section("MLflow", "Left out."))
