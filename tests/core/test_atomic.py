"""A replaced file has its old contents or its new ones, and no draft stays behind."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from moe_plugin import atomic


@pytest.fixture
def file(tmp_path):
    (tmp_path / "a[1].txt").write_text("old")
    return tmp_path / "a[1].txt"


def contents(folder):
    return [path.read_text() for path in folder.iterdir()]


def test_the_old_contents_stay_until_the_block_ends(file):
    with atomic.replacing(file) as draft:
        draft.write_text("new")
        assert file.read_text() == "old"
    assert file.read_text() == "new" and contents(file.parent) == ["new"]


def test_a_failed_write_changes_nothing(file):
    with pytest.raises(KeyboardInterrupt), atomic.replacing(file) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert contents(file.parent) == ["old"]


def test_unless_keeps_the_old_file(file):
    with atomic.replacing(file, unless=file.exists) as draft:
        draft.write_text("new")
    assert contents(file.parent) == ["old"]


def test_two_writers_do_not_share_a_draft(file):
    with atomic.replacing(file) as draft:
        draft.write_text("last")
        atomic.write_text(file, "first")
    assert contents(file.parent) == ["last"]


def test_the_contents_are_synced_before_the_rename(file, monkeypatch):
    seen = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: seen.append((os.read(descriptor, 9), file.read_text())))
    atomic.write_text(file, "new")
    assert seen == [(b"new", "old")]


def test_the_longest_name_can_be_written(tmp_path):
    atomic.write_text(tmp_path / ("語" * 85), "new")
    assert contents(tmp_path) == ["new"]


def test_drafts_are_removed_by_host(file, monkeypatch):
    unfinished = []
    for host in ("there", "here"):
        monkeypatch.setattr(socket, "gethostname", lambda host=host: host)
        unfinished.append(atomic.replacing(file))
        unfinished[-1].__enter__().write_text(host)
    atomic.remove_drafts(file, this_host_only=True)
    assert sorted(contents(file.parent)) == ["old", "there"]
    atomic.remove_drafts(file)
    assert contents(file.parent) == ["old"]


def test_a_file_system_that_cannot_sync_a_folder_is_no_failure():
    atomic.sync(Path("/proc"))
    with pytest.raises(OSError, match="Invalid argument"):
        atomic.sync(Path("/proc/version"))


def test_it_does_not_import_torch():
    program = "import sys, moe_plugin.atomic; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
