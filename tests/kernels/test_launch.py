import heapq
import inspect
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from moe_plugin_kernels import sort_slots, torch_ops, triton_ops
from moe_plugin_kernels.backend import operations
from moe_plugin_kernels.candidates import OPERATIONS
from moe_plugin_kernels.slots import most_tiles
from moe_plugin_kernels.triton_ops import launch
from moe_plugin_kernels.triton_ops.schedule import schedule_tiles, tile_coordinates
from moe_plugin_kernels.triton_ops.tilings import HOPPER, TILINGS, choose_tiling
from tests.kernels.oracle import AWKWARD, DEVICE, SPARSE


def test_twins_have_the_same_signatures():
    assert set(triton_ops.__all__) - set(torch_ops.__all__) == {*OPERATIONS.values(), "schedule_tiles"}
    for name in torch_ops.__all__:
        assert inspect.signature(getattr(triton_ops, name)) == inspect.signature(getattr(torch_ops, name))


def test_importing_the_package_needs_no_triton():
    subprocess.run(
        [sys.executable, "-c", "import sys; sys.modules['triton'] = None; import moe_plugin_kernels"], check=True
    )


def test_direct_launches_run_the_kernels_that_triton_would():
    command, environment = (
        [sys.executable, "-m", "tests.kernels.direct_launches"],
        os.environ | {"TRITON_INTERPRET": "0"},
    )
    direct, launches = map(
        int, subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]).split()
    )
    assert launches / 2 < direct < launches


def test_unknown_backend_is_refused():
    with pytest.raises(ValueError, match="'triton' or 'torch'"):
        operations("cuda")


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(RuntimeError, match="needs CUDA tensors"):
        triton_ops.gather_rows(torch.ones(2, 3), sort_slots(torch.zeros(2, 1, dtype=torch.long), 1))


def test_tma_is_chosen_only_for_aligned_operands_on_hopper(monkeypatch):
    flat = torch.zeros(200, dtype=torch.bfloat16)
    aligned, shifted, odd = flat[:128].view(8, 16), flat[4:132].view(8, 16), flat[:96].view(8, 12)
    monkeypatch.setattr(launch, "hardware", lambda device: launch.Hardware(hopper=True, multiprocessors=132))
    assert [choose_tiling("project", "triton", aligned, t).tma for t in (aligned, shifted, odd)] == [True, False, False]
    monkeypatch.setattr(launch, "hardware", lambda device: launch.Hardware(hopper=False, multiprocessors=108))
    assert not choose_tiling("project", "triton", aligned).tma


@pytest.mark.parametrize(
    "sizes",
    [SPARSE, AWKWARD, (65,) * 9, (3, 64 * 130, 1), pytest.param((0, 0, 1, 70) * 128, marks=pytest.mark.slow)],
    ids=["idle", "awkward", "meets-the-bound", "one-long-group", "512-experts"],
)
def test_schedule_lists_every_tile_within_its_bound(sizes):
    experts = torch.repeat_interleave(torch.tensor(sizes))[:, None].to(DEVICE)
    *lists, by_load = schedule_tiles(sort_slots(experts, len(sizes))).T.tolist()
    spans = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    for height, (count, *listed) in zip((64, 128), lists, strict=True):
        tiles = [(e, first, end - first) for e, (start, end) in enumerate(spans) for first in range(start, end, height)]
        assert count == len(tiles) <= most_tiles(len(experts), len(sizes), height)
        assert listed[: 3 * count] == list(itertools.chain(*tiles))
    assert by_load[: len(sizes)] == sorted(range(len(sizes)), key=lambda expert: -sizes[expert])


@triton.jit
def _walk(out, row_tiles, COLUMN_TILES: tl.constexpr):
    row, column = tile_coordinates(tl.program_id(0), row_tiles, COLUMN_TILES)
    tl.store(out + tl.program_id(0), row * COLUMN_TILES + column)


@pytest.mark.parametrize("row_tiles", [3, 8, 19])
def test_the_walk_visits_every_tile_once(row_tiles):
    out = torch.empty(row_tiles * 3, dtype=torch.int32, device=DEVICE)
    _walk[(len(out),)](out, row_tiles, 3, **launch.OPTIONS)
    assert sorted(out.tolist()) == list(range(len(out)))


@pytest.mark.parametrize("operation", ["gate_up", "project", "down_backward"])
def test_only_a_persistent_grid_needs_a_second_wave_beside_nccl(monkeypatch, operation):
    """A count of equal tiles on an H100, for the `fine` shape, when programs go to whichever multiprocessor is free."""
    monkeypatch.setattr(launch, "hardware", lambda device: launch.Hardware(hopper=True, multiprocessors=132))
    tiles, persistent = 1056 * 8, HOPPER[operation]

    def duration(tiling, multiprocessors):
        (programs,), free = tiling.grid(tiles, DEVICE), [0] * (multiprocessors * tiling.resident)
        for program in range(programs):
            heapq.heapreplace(free, free[0] + len(range(program, tiles, programs)))
        return max(free)

    dealt = TILINGS[operation][persistent.name.removesuffix("_persistent")]
    assert duration(dealt, 132 - 16) <= 1.2 * duration(persistent, 132) < 0.65 * duration(persistent, 132 - 16)
