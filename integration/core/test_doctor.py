"""On several ranks the doctor checks each dispatcher, and every rank hears of one rank's fault."""

import sys

import pytest
import torch.distributed as dist

from integration.ranks import run_ranks
from moe_plugin import experts
from moe_plugin_recipes.doctor.examine import examine


def sound_then_faulty():
    first, speaks = examine()
    if dist.get_rank() == 1:
        sound = experts.routed_experts
        experts.routed_experts = lambda *args, **kwargs: 1.2 * sound(*args, **kwargs)
        sys.modules["moe_plugin.megatron"] = None  # Its import then fails.
    return first, speaks, examine()[0]


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_the_doctor_on_two_ranks(backend):
    (sound, speaks, faulty), (_, other_speaks, _) = run_ranks(2, sound_then_faulty, backend=backend)
    assert speaks and not other_speaks and [device["rank"] for device in sound["devices"]] == [0, 1]
    assert sound["ok"] and {check["name"].split()[-1] for check in sound["checks"]} >= {"alltoall", "allgather"}
    dispatchers = [path["takes"] for path in sound["auto"] if path["case"].startswith("dispatcher")]
    assert [name == "local" for name in dispatchers] == [True, False, False]
    assert not any(check["ok"] for check in faulty["checks"])
    assert faulty["hosts"][1]["state"].startswith("on rank 1, FAILED to load")
