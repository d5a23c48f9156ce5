import json

import pytest
import torch

from moe_plugin_kernels import table
from moe_plugin_kernels.candidates import PRODUCTS, Shape

CPU, SHAPE = torch.device("cpu"), Shape(64, 32, 4)
ENTRY = table.Entry(dict.fromkeys(PRODUCTS, "grouped_mm") | {"down": "triton"}, {"ours": 2.0, "megatron": 3.0}, 512)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(table, "SHIPPED", tmp_path / "shipped")


def test_an_entry_is_read_back():
    path = table.store(SHAPE, CPU, ENTRY)
    assert table.lookup(SHAPE, CPU) == ENTRY and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "other",
    [
        {"hidden": 8},
        {"experts": 8},
        {"activation": "gelu"},
        {"dtype": "float16"},
        {"layout": "separate"},
        {"transposed": True},
        {"main_grad": True},
    ],
)
def test_another_shape_has_no_entry(other, caplog):
    table.store(SHAPE, CPU, ENTRY)
    assert table.lookup(SHAPE._replace(**other), CPU) is None and not caplog.messages


def test_the_users_entry_comes_before_a_shipped_one():
    shipped = table.Entry(dict.fromkeys(PRODUCTS, "torch"), {}, 1)
    table.store(SHAPE, CPU, shipped, table.SHIPPED)
    assert table.lookup(SHAPE, CPU) == shipped
    table.store(SHAPE, CPU, ENTRY)
    assert table.lookup(SHAPE, CPU) == ENTRY


@pytest.mark.parametrize(
    "content", [b"", b"[]", b"null", b'{"version": 1', b'{"version": 1}', b"\x80\x04", b"[" * 10**5]
)
def test_a_damaged_entry_is_ignored_with_a_warning(content, caplog):
    path = table.store(SHAPE, CPU, ENTRY)
    path.write_bytes(content)
    assert table.lookup(SHAPE, CPU) is None and str(path) in caplog.text and "damaged" in caplog.text


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda stored: stored.update(version=2), "format 2"),
        (lambda stored: stored["key"].update(triton="2.1"), "triton 2.1"),
        (lambda stored: stored["sources"].update(down="0"), "the code of down has changed"),
        (lambda stored: stored["choice"].update(down="triton_1x1x1"), "no candidate triton_1x1x1"),
        (lambda stored: stored.update(tokens=float("inf")), "damaged"),
    ],
)
def test_a_stale_entry_is_ignored_with_a_warning(spoil, reason, caplog):
    path = table.store(SHAPE, CPU, ENTRY)
    spoil(stored := json.loads(path.read_text()))
    path.write_text(json.dumps(stored))
    assert table.lookup(SHAPE, CPU) is None and reason in caplog.text


def test_only_a_contender_that_was_timed_can_be_beaten():
    assert ENTRY.beats("megatron") and not ENTRY.beats("transformer_engine")
