"""The home folder, the temporary folder and the cards that Ray's processes get."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from sweeps.cluster import settings


def test_rays_home_has_the_users_files_and_leaves_them_as_they_were(tmp_path, monkeypatch):
    files = {".config/pip/pip.conf": "[global]\ntimeout = 77\n", ".netrc": "", settings.CLUSTER_FILE: "mine"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("HOME", str(tmp_path))
    with settings.short_temp() as temp:
        variables = settings.quiet_home(temp)
        pip = [sys.executable, "-m", "pip", "config", "get", "global.timeout"]
        assert subprocess.check_output(pip, env=variables) == b"77\n"
        assert Path(variables["HOME"], ".netrc").is_file()
        assert Path(variables["HOME"], settings.CLUSTER_FILE).read_text() == "{}"
    assert {name: (tmp_path / name).read_text() for name in files} == files

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings.restore_home()
    assert Path.home() == tmp_path


def test_a_long_tmpdir_holds_the_files_behind_a_short_path(tmp_path, monkeypatch):
    (scratch := tmp_path / ("scratch" * 10)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    with settings.short_temp() as temp:
        assert len(str(temp.parent)) <= settings.MAX_TEMP_PATH
        assert temp.resolve().parent == scratch
    assert (os.path.lexists(temp), list(scratch.iterdir())) == (False, [])


@pytest.mark.parametrize(
    ("variables", "hidden"),
    [
        ({}, False),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, True),
        ({"SLURM_JOB_ID": "7"}, True),
        ({"SLURM_JOB_ID": "7", "CUDA_VISIBLE_DEVICES": "2"}, False),
    ],
)
def test_a_slurm_job_without_cards_takes_none(monkeypatch, variables, hidden):
    monkeypatch.setattr(os, "environ", variables)
    assert settings.cards_are_hidden() == hidden
