"""A staged folder reaches the disk before it gets its name, and any damage to it is found."""

import os
import random

import pytest

from moe_plugin import storage
from moe_plugin.errors import StorageError

FILES = ("__0_0.distcp", ".metadata", "trainer.pt")


def save(folder, text=b"weights"):
    with storage.staged(folder) as draft, storage.writing(folder):
        for name in FILES:
            (draft / name).write_bytes(100 * text)
    return folder


def test_every_file_is_synced_before_the_rename_and_the_rename_after_it(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync

    def watched(descriptor):
        synced.append((os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")), (tmp_path / "one").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    save(tmp_path / "one")
    assert set(synced[:-2]) == {(name, False) for name in (*FILES, storage.CHECKSUMS)}
    assert synced[-2:] == [(".one.partial", False), (tmp_path.name, True)]


@pytest.mark.parametrize("name", [*FILES, storage.CHECKSUMS])
def test_a_missing_cut_or_flipped_file_is_found(name, tmp_path):
    chance = random.Random(name)
    for trial in range(20):
        file = save(tmp_path / str(trial)) / name
        data = bytearray(file.read_bytes())
        if trial == 0:
            assert storage.damage(file.parent) is None
            file.unlink()
        elif trial % 2:
            file.write_bytes(data[: chance.randrange(len(data))])
        else:
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            file.write_bytes(data)
        fault = storage.damage(file.parent)
        assert fault and (name in fault or name == storage.CHECKSUMS)


def test_a_failed_overwrite_leaves_the_old_folder_and_no_draft(tmp_path):
    folder = save(tmp_path / "last.ckpt")
    with (
        pytest.raises(StorageError, match=r"last\.ckpt' cannot be written: No space left on device"),
        storage.staged(folder) as draft,
        storage.writing(folder),
    ):
        (draft / "shard").symlink_to("/dev/full")
        (draft / "shard").write_bytes(b"new")
    assert list(tmp_path.iterdir()) == [folder] and storage.damage(folder) is None
    assert (save(folder, b"new") / "trainer.pt").read_bytes().startswith(b"new")
    assert list(tmp_path.iterdir()) == [folder]


def test_a_folder_that_vanishes_is_not_blamed_on_space(tmp_path):
    folder = tmp_path / "run" / "one"
    with (
        pytest.raises(StorageError, match="moved or deleted while the run went on"),
        storage.staged(folder) as draft,
        storage.writing(folder),
    ):
        folder.parent.rename(tmp_path / "elsewhere")
        (draft / "shard").write_bytes(b"new")


def test_a_removal_spares_what_a_link_points_to_and_never_ends_a_run(tmp_path, caplog, monkeypatch):
    caplog.set_level("WARNING", storage.logger.name)  # Commands that ran in this process have set their own level.
    monkeypatch.setattr(storage.logger, "handlers", [caplog.handler])
    archived, stuck, plain = (save(tmp_path / name) for name in ("archived", "stuck", "plain"))
    (tmp_path / "link").symlink_to(archived)
    (tmp_path / ".stuck.removed").touch()  # A folder cannot be renamed over a file.
    for folder in (tmp_path / "link", tmp_path / "deleted by hand", stuck, plain):
        storage.remove(folder)
    assert sorted(os.listdir(tmp_path)) == [".stuck.removed", "archived", "stuck"]
    assert storage.damage(archived) is None and "cannot be removed: Not a directory" in caplog.text
