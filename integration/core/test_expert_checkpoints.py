"""The state dict of a layer with `expert_group`, in PyTorch's distributed checkpoints and in a file for each rank."""

import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from integration.ranks import run_ranks
from moe_plugin import MoE, MoEConfig

CONFIG = MoEConfig(hidden_size=8, expert_width=4, num_experts=4, top_k=2)
SAVES = {
    "save": lambda state, path: dcp.save(state, checkpoint_id=path),
    "async": lambda state, path: dcp.async_save(state, checkpoint_id=path).result(),
    "staged": lambda state, path: dcp.async_save(
        state, checkpoint_id=path, async_stager=DefaultStager(StagingOptions(False, False, False, False))
    ).result(),
}


def layer(seed, group=None):
    torch.manual_seed(seed)
    return MoE(CONFIG, expert_group=group)


def round_trips(folder):
    saved, restored = layer(0, dist.group.WORLD), {}
    for name, save in SAVES.items():
        save(get_model_state_dict(saved), folder / name)
        restored[name] = layer(1, dist.group.WORLD)
        state = get_model_state_dict(restored[name])
        dcp.load(state, checkpoint_id=folder / name)
        set_model_state_dict(restored[name], state)
    torch.save(saved.state_dict(), file := io.BytesIO())
    own_file = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert all(type(own_file[key]) is torch.Tensor for key in ("experts.w1", "experts.w2"))
    restored["own file"], restored["assigned"] = layer(1, dist.group.WORLD), layer(1, dist.group.WORLD)
    restored["own file"].load_state_dict(own_file)
    restored["assigned"].load_state_dict(saved.state_dict(), assign=True)
    assert type(restored["assigned"].experts.w1) is torch.nn.Parameter
    return {name: moe.experts.w1.detach() for name, moe in restored.items()}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    return folder, run_ranks(2, round_trips, folder)


@pytest.mark.parametrize("way", [*SAVES, "own file", "assigned"])
def test_each_rank_gets_its_own_experts_back(job, way):
    assert torch.equal(torch.cat([rank[way] for rank in job[1]]), layer(0).experts.w1)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_process_loads_all_experts(job):
    whole = layer(1)
    dcp.load(whole.state_dict(), checkpoint_id=job[0] / "save")
    torch.testing.assert_close(dict(whole.named_parameters()), dict(layer(0).named_parameters()), rtol=0, atol=0)
