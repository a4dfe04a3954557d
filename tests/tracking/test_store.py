"""The URI of a SQLite store names its file, whatever the path holds."""

from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import make_url

from sweeps.tracking import store


@given(st.lists(st.sampled_from(["a", "?", "%", "20", "3F", " ", "#", "'", "é", "/"])))
def test_sqlalchemy_reads_back_the_path_that_we_wrote(parts):
    path = Path("/", "x" + "".join(parts), "mlflow.db")
    uri = store.sqlite_uri(path)
    assert Path(make_url(uri).database) == store.sqlite_file(uri) == path
    assert store.is_on_this_disk(uri)


def test_a_users_relative_store_is_made_absolute_and_keeps_its_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(store.VARIABLE, "sqlite:///runs.db?timeout=30")
    assert store.tracking_uri() == f"sqlite:///{tmp_path}/runs.db?timeout=30"
    assert store.sqlite_file(store.tracking_uri()) == tmp_path / "runs.db"
