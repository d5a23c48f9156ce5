import functools
from types import SimpleNamespace

import pytest

from integration.recipes.jobs import Job, count_moments


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """A finished run, and the numbers of moments at which it could have been killed."""
    folder, counts = tmp_path_factory.mktemp("uninterrupted"), tmp_path_factory.mktemp("counts")
    Job(folder, fault=functools.partial(count_moments, counts)).finish()
    calls, operations = zip(*(map(int, (counts / rank).read_text().split()) for rank in "01"), strict=True)
    return SimpleNamespace(folder=folder, calls=min(calls), file_operations=operations[0])
