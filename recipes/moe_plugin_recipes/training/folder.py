"""A run folder: `recipe.yaml`, `metrics.jsonl`, `checkpoints/step-N/`, `routing/` and the loggers' files."""

import contextlib
import errno
import itertools
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from moe_plugin import ConfigError
from moe_plugin.atomic import remove_drafts, sync, write_text
from moe_plugin.errors import StorageError
from moe_plugin.storage import CHECKSUMS, remove
from moe_plugin_recipes.loading import recipe_yaml
from moe_plugin_recipes.recipe import Recipe

_HEADER = "# The recipe that moe-plugin resolved for this run. Its version is also that of the folder's format.\n"


class RunFolder:
    """Any rank may read it. Rank 0 alone writes, apart from the checkpoints' shards."""

    def __init__(self, path: str) -> None:
        self.name, self.path = path, Path(path).expanduser().absolute()
        self.metrics, self.recipe = self.path / "metrics.jsonl", self.path / "recipe.yaml"
        self.routing = self.path / "routing"
        self._saved = self.path / ".saved"  # Tells a run whose checkpoints are gone from one that never had any.
        self._lock = self.path / ".lock"
        self._claim: int | None = None  # A descriptor of the lock file, while this process holds the folder.

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08d}"

    def checkpoint_steps(self) -> list[int]:
        """Oldest first. A checkpoint gets its name only once it is whole."""
        try:
            names = os.listdir(self.path / "checkpoints")  # A glob takes a folder that it cannot read for an empty one.
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise ConfigError(f"{error.filename!r} cannot be read: {error.strerror}. Mend that, and resume.") from None
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name))

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other jobs out. The system releases the lock however this process ends."""
        lock = FileLock(self._lock)
        try:
            if (self.recipe.exists() or self.metrics.exists()) and not self._holds_a_run():
                raise ConfigError(
                    f"run_dir={self.name!r} has a recipe.yaml or metrics.jsonl of your own; choose another."
                )
            self.checkpoint(0).parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
            self._claim = os.open(self._lock, os.O_RDONLY)  # Held open, so that no other file can get its inode.
        except Timeout:
            raise ConfigError(
                f"run_dir={self.name!r} is in use by another job; stop that, or choose another."
            ) from None
        except OSError as error:
            raise ConfigError(f"run_dir={self.name!r} cannot be written: {error.strerror}. Choose another.") from None
        try:
            if self._saved.exists() and self.metrics.exists() and not self.checkpoint_steps():
                raise ConfigError(
                    f"run_dir={self.name!r} has lost its checkpoints, and a fresh start would erase its logs; restore "
                    "one, choose a new run_dir, or delete its metrics.jsonl."
                )
            # What a killed save or pruning has left may be as large as a checkpoint.
            for leftover in self.path.glob("checkpoints/.step-*"):
                if leftover.suffix in (".partial", ".removed"):
                    shutil.rmtree(leftover, ignore_errors=True)
            yield
        finally:
            os.close(self._claim)
            self._claim = None
            lock.release()

    def _holds_a_run(self) -> bool:
        """Whether its recipe.yaml and metrics.jsonl are ours to rewrite. Editors and YAML tools drop comments."""
        if self._saved.exists() or any((self.checkpoint(s) / CHECKSUMS).exists() for s in self.checkpoint_steps()):
            return True
        if self.recipe.is_file() and _HEADER.rstrip().encode() in self.recipe.read_bytes():
            return True
        if not (self.metrics.is_file() and self.checkpoint(0).parent.is_dir()):
            return False
        with self.metrics.open("rb") as file:  # A run that was killed before its first checkpoint.
            return {b'"step":', b'"tokens_per_s":'} <= set(file.readline(2**16).lstrip(b"{").split())

    def require_claim(self) -> None:
        """Call this before writing. A lock does not help a stopped job whose whole folder was replaced meanwhile."""
        if self._claim is None:
            return
        try:
            if os.path.samestat(os.fstat(self._claim), self._lock.stat()):
                with contextlib.suppress(OSError):  # Clusters purge files that look unused.
                    os.utime(self._claim)
                return
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE):
                raise
        if os.path.lexists(self._lock):
            raise StorageError(
                f"run_dir={self.name!r} was replaced by another job's folder, so this job ends and leaves that alone. "
                "If its own folder was moved, resume with run_dir set to the new place."
            )
        raise StorageError(
            f"run_dir={self.name!r} or its .lock has vanished: it was deleted or moved, or its file system is no "
            "longer mounted. Restore it, or set run_dir to its new place, and resume."
        )

    def begin(self, recipe: Recipe, step: int) -> None:
        """Record the recipe, and forget the steps after `step`, which will run again."""
        self.require_claim()
        remove_drafts(self.recipe)
        write_text(self.recipe, _HEADER + recipe_yaml(recipe))
        if not self.checkpoint_steps():
            self._saved.unlink(missing_ok=True)
        with open(self.metrics, "a+b") as file:
            file.seek(0)
            end = 0
            for line in file if step else ():
                number = re.match(rb'\{"step": (\d+)', line)
                if not line.endswith(b"\n") or (number and int(number[1]) > step):
                    break
                end += len(line)
                if number and int(number[1]) == step:  # A machine that crashed may have left anything after it.
                    break
            file.truncate(end)

    def append(self, step: int, metrics: Mapping[str, float]) -> None:
        """JSON has no NaN or infinity, so those become null."""
        self.require_claim()
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        with open(self.metrics, "a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step} | finite) + "\n")

    def sync_logs(self) -> None:
        """A checkpoint must not reach the disk before the logs that lead up to it."""
        sync(self.metrics, *(path for path in self.routing.glob("*") if path.is_file()), self.path)

    def set_aside(self, checkpoint: Path) -> Path:
        """Rename a damaged checkpoint, so that it is neither resumed, nor replaced, nor pruned."""
        names = (f"damaged-{checkpoint.name}" + (f"-{count}" if count > 1 else "") for count in itertools.count(1))
        return checkpoint.rename(next(path for path in map(checkpoint.with_name, names) if not path.exists()))

    def mark_saved(self) -> None:
        self.require_claim()
        self._saved.write_bytes(b"")

    def prune(self, keep: int) -> None:
        """Remove all but the newest `keep` checkpoints; 0 keeps them all."""
        for step in self.checkpoint_steps()[:-keep] if keep else ():
            self.require_claim()
            remove(self.checkpoint(step))
