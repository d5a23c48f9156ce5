"""Distributed checkpoints of weights go both ways between stock and ours, at any layout."""

import pytest
import torch
from megatron.core import dist_checkpointing, parallel_state

from integration.megatron.models import case, gpt, megatron_config, seed, start
from integration.megatron.training import distributed, make_batch, run_schedule
from integration.ranks import run_ranks
from moe_plugin import ConfigError
from moe_plugin.megatron import config_from_megatron
from tests.compare import assert_close

BIAS = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
# Changes to the model, and whether each shard is saved under a key of its own.
FORMATS = {
    "homogeneous": (BIAS, False),
    "mixed": ({"moe_layer_freq": [0, 1], "gated_linear_unit": False}, False),
    "singleton": (BIAS, True),
}


def sharded(model, singleton):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return model.sharded_state_dict(metadata={"singleton_local_shards": singleton, "dp_cp_group": group})


def outputs(model):
    batch = make_batch(1)
    for field in (batch.tokens, batch.labels):
        field[:] = torch.arange(field[0, 0].numel()).view_as(field[0, 0])  # The same on any number of replicas.
    return run_schedule(distributed([model]), batch, forward_only=True)[0]


def handed_on(folder, layouts):
    """Stock saves, we load and save at a second layout, and stock loads at a third. Each starts from other weights."""
    expected = {}
    for turn, layout in enumerate(layouts):
        start(**layout)
        for name, (settings, singleton) in FORMATS.items():
            with case(f"{name}, {layout}"):
                seed(turn)
                config = megatron_config(**settings)
                (model,) = gpt(config, config_from_megatron(config) if turn == 1 else None)
                if turn == 0:
                    for key, tensor in model.state_dict().items():
                        if key.endswith("expert_bias"):
                            tensor.normal_(std=0.3)
                        elif ".local_experts." in key and key.endswith("weight"):
                            tensor.mul_(1 + 0.2 * parallel_state.get_expert_model_parallel_rank())  # Or all are alike.
                    expected[name] = outputs(model)
                else:
                    path = folder / f"{name}{turn - 1}"
                    model.load_state_dict(dist_checkpointing.load(sharded(model, singleton), path, strict="raise_all"))
                    assert_close(outputs(model), expected[name])
                if turn < 2:
                    (folder / f"{name}{turn}").mkdir(exist_ok=True)
                    torch.distributed.barrier()
                    dist_checkpointing.save(sharded(model, singleton), folder / f"{name}{turn}")


@pytest.mark.parametrize(
    ("world", "layouts"),
    [(2, [{"tensor": 2}, {"expert": 2}, {}]), (4, [{"expert": 4}, {"expert": 2, "expert_tensor": 2}, {"tensor": 2}])],
)
def test_stock_and_ours_load_each_other_strictly(tmp_path, world, layouts):
    run_ranks(world, handed_on, tmp_path, layouts)


@pytest.mark.gpu
def test_stock_and_ours_load_each_other_on_a_gpu(tmp_path):
    run_ranks(1, handed_on, tmp_path, [{}, {}, {}], backend="nccl")


def recorded(folder):
    """As Megatron's trainers and Bridge do: one mapping goes to the model, and then into the checkpoint."""
    start()
    config, group = megatron_config(), {"dp_cp_group": parallel_state.get_data_parallel_group()}

    def load(options, **changes):
        (model,) = gpt(config, options)
        metadata = dist_checkpointing.load_content_metadata(folder) | group
        metadata["moe_plugin"] |= changes
        shards = {"model": model.sharded_state_dict(metadata=metadata)}
        model.load_state_dict(dist_checkpointing.load(shards, folder, strict="raise_all")["model"])

    olmo, metadata = config_from_megatron(config, merge="olmo"), dict(group)
    shards = {"model": gpt(config, olmo)[0].sharded_state_dict(metadata=metadata)}
    del metadata["dp_cp_group"]
    dist_checkpointing.save(shards, folder, content_metadata=metadata)
    for same in (olmo, None, config_from_megatron(config, merge={"routed": 2}, score="softmax")):
        load(same)
    for changes, message in [
        ({}, "trained with routed_scale=2.0 and this job has routed_scale=1.0"),
        ({"merge": {"routed": 2, "shared": 0.5}}, "shared_scale=0.5"),
        ({"merge": "olmo", "score": "sigmoid"}, "score=sigmoid"),
        ({"merge": "olmo", "score": "softmax", "normalize": False}, "normalize=False"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load(config_from_megatron(config, **changes))
    for damage, message in [({"version": 2}, "upgrade moe-plugin"), ({"routed_scale": "two"}, "a finite number")]:
        with pytest.raises(ConfigError, match=message):
            load(olmo, **damage)
    for name in ("linear_bias", "latent_norm"):
        with pytest.raises(ConfigError, match=f"trained with {name}=true, whose weights this job would leave out"):
            load(olmo, selection=metadata["moe_plugin"]["selection"] | {name: True})
    stacked = {"moe_plugin": metadata["moe_plugin"] | {"stacked_experts": True}}
    with pytest.raises(ConfigError, match="dp_reshardable optimizer state is in the order of stacked experts"):
        gpt(config, olmo)[0].sharded_state_dict(
            metadata=stacked | group | {"distrib_optim_sharding_type": "dp_reshardable"}
        )
    return dist_checkpointing.load_content_metadata(folder)


def test_a_checkpoint_records_score_and_merge_and_another_is_refused(tmp_path):
    record = {"version": 1, "score": "topk_softmax", "normalize": True, "routed_scale": 2, "shared_scale": 1}
    record["selection"] = {"top_k": 2, "num_groups": 1, "group_top_k": 1, "group_score_k": None, "activation": "swiglu"}
    record["selection"] |= dict.fromkeys(["activation_clamp", "activation_cap", "activation_up_cap"])
    record["selection"] |= {"activation_offset": 0, "linear_bias": False}
    record["selection"] |= {"latent_size": None, "latent_norm": False, "latent_norm_eps": 1e-5}
    assert run_ranks(1, recorded, tmp_path) == [
        {"moe_plugin": record | {"biased": False, "stacked_experts": False, "our_experts": True}}
    ]
