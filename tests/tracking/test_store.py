"""The URI of a SQLite store names its file, whatever the path holds."""

import contextlib
import sqlite3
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


def test_a_question_mark_in_a_users_path_is_not_the_start_of_options(tmp_path, monkeypatch):
    for options in ("", "?timeout=30"):
        monkeypatch.setenv(store.VARIABLE, f"sqlite:///{tmp_path}/why?/a?b=c/runs.db{options}")
        url = make_url(store.tracking_uri())
        assert (url.database, bool(url.query)) == (f"{tmp_path}/why?/a?b=c/runs.db", bool(options))


def test_for_an_older_sqlalchemy_sqlite_itself_reads_the_escapes(tmp_path, monkeypatch):
    """Before version 2.1 SQLAlchemy passes a name on as it is written."""
    monkeypatch.setattr(store.metadata, "version", lambda _: "2.0.36")
    uri = store.sqlite_uri(path := tmp_path / "why? #1%20.db")
    name, _, options = uri.removeprefix(store.ESCAPED_SQLITE).partition("?")
    with contextlib.closing(sqlite3.connect(name, uri=options == "uri=true")) as database:
        database.execute("CREATE TABLE runs (id)")
    assert list(tmp_path.iterdir()) == [path] == [store.sqlite_file(uri)]
    assert store.absolute_uri(uri) == uri


def test_a_users_relative_store_is_made_absolute_and_keeps_its_options(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(store.VARIABLE, "sqlite:///runs.db?timeout=30")
    assert store.tracking_uri() == f"sqlite:///{tmp_path}/runs.db?timeout=30"
    assert store.sqlite_file(store.tracking_uri()) == tmp_path / "runs.db"
