"""A conversion that is killed, or that still runs, and a second one into the same folder."""

import os
import signal
import subprocess
import sys

import pytest

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.files import new_folder

KILLED = """
import os, pathlib, signal, sys
from moe_plugin_recipes.convert.files import new_folder

def kill(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == sys.argv[2]:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
with new_folder(pathlib.Path(sys.argv[1]), last="last") as draft:
    (draft / "last").touch()
    (draft / "weights").mkdir()
"""


def fill(target):
    with new_folder(target, last="new") as draft:
        (draft / "new").touch()


@pytest.mark.parametrize(("exists", "before_moving"), [(False, "out"), (True, "weights"), (True, "last")])
def test_a_killed_conversion_is_cleared_away_by_the_next(exists, before_moving, tmp_path):
    target = tmp_path / "out"
    if exists:
        target.mkdir()
    assert subprocess.run([sys.executable, "-c", KILLED, target, before_moving]).returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("*.partial"))
    fill(target)
    assert sorted(tmp_path.rglob("*")) == [target, target / "new"]


def test_a_users_file_beside_a_leftover_stays(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED, tmp_path, "last"])
    (tmp_path / "mine").touch()
    with pytest.raises(ConfigError, match="holds 'mine'"):
        fill(tmp_path)
    assert os.listdir(tmp_path) == ["mine"]


@pytest.mark.parametrize("name", ["", "new folder"])
def test_a_running_conversion_is_left_alone(name, tmp_path):
    with new_folder(tmp_path / name, last="first") as draft:
        (draft / "first").touch()
        with pytest.raises(ConfigError, match="being written by another conversion"):
            fill(tmp_path / name)
    assert os.listdir(tmp_path / name) == ["first"]
