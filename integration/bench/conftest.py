from types import SimpleNamespace

import pytest

from integration import ranks


@pytest.fixture
def quick_workers(monkeypatch):
    """On a CPU, workers fork from a server with Megatron imported. `test_workers` spawns, as the command does."""
    monkeypatch.setattr(
        "moe_plugin_recipes.bench.workers.multiprocessing", SimpleNamespace(get_context=lambda _: ranks._CONTEXT)
    )
    monkeypatch.setattr("moe_plugin_recipes.cli._configure_output", lambda: None)
