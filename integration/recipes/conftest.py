from types import SimpleNamespace

import pytest

from integration.recipes.jobs import Job


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    return SimpleNamespace(folder=folder, cpu_seconds=Job(folder).finish().cpu_seconds)
