"""The instance scope finds each document, however Megatron lays a pack out over ranks."""

import pytest
import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams

from integration.megatron.models import HIDDEN, LENGTH, TOP_K, block_spec, case, megatron_config, start
from integration.megatron.parity import RECOMPUTE, Trial, balanced, plugin_config
from integration.megatron.training import make_batch
from integration.ranks import run_ranks
from moe_plugin import ConfigError, Step
from moe_plugin.megatron import install
from moe_plugin.megatron.compat.versions import MOE_SEES_PACKING
from tests import oracle
from tests.compare import assert_close


def pack(lengths, slots):
    """One sequence a microbatch, in which documents of `lengths` are padded to `slots`."""
    batch = make_batch(2)
    padding = torch.cat([torch.arange(slot) >= length for length, slot in zip(lengths, slots, strict=True)])
    padding = padding.expand_as(batch.tokens[:, :, :1])
    bounds = (0, *torch.tensor(slots).cumsum(0).tolist())
    return type(batch)(batch.tokens[:, :, :1], batch.labels[:, :, :1], padding, (~padding).float(), bounds)


def packed(layout):
    """The oracle takes each document as a sequence of its own, which is the padded batch."""
    start(**layout)
    batch = pack((3, 7, 1), (4, 8, 4) if "context" in layout else (3, 7, LENGTH - 10))
    for recompute in ("none", "uniform", "moe"):
        with case(f"recompute {recompute}"):
            settings = RECOMPUTE[recompute] | {"calculate_per_token_loss": recompute == "uniform"}
            trial = Trial(plugin_config(balance=balanced("instance")), False, **settings)
            if recompute == "moe" and not MOE_SEES_PACKING:
                with pytest.raises(ConfigError, match="take moe out of recompute_modules"):
                    trial.check_step(batch)
            else:
                trial.check_step(batch)


@pytest.mark.parametrize(("world", "layout"), [(1, {}), (2, {"context": 2}), (4, {"context": 2, "tensor": 2})])
def test_packed_documents_count_apart(world, layout):
    run_ranks(world, packed, layout)


def one_run_a_rank(contiguous):
    """Each rank holds consecutive tokens, which the transformer layer folds into columns of `tokens_per_sample`."""
    start(**{"context" if contiguous else "tensor": 2})
    config = megatron_config()
    if contiguous:
        from megatron.core.transformer.moe.moe_layer_config import MoELayerConfig

        config = MoELayerConfig.from_config(megatron_config(linear_cp_layout="contiguous"))
    spec = install(block_spec(config, attention=False).layer_specs[0], plugin_config(balance=balanced("instance")))
    layer = spec(config=config, layer_number=1)
    lengths = [3, 7, 1, 9, 4]
    bounds = torch.tensor([0, *lengths]).cumsum(0).int()
    x = torch.randn(sum(lengths), 1, HIDDEN, generator=torch.Generator().manual_seed(0))
    step = Step(layer)
    step.begin()
    packing = PackedSeqParams("thd", bounds, bounds, tokens_per_sample=4)
    layer(x.chunk(2)[dist.get_rank()], packed_seq_params=packing)[0].sum().backward()

    logits = layer.pre_mlp_layernorm(x[:, 0]) @ layer.mlp.router.weight.T
    documents = [oracle.select(part, TOP_K) for part in logits.split(lengths)]
    expected = torch.stack([oracle.balance_loss(routes.scores, routes.experts) for routes in documents]).mean()
    assert_close(step.end()["layers.0"].losses["instance"], expected)


@pytest.mark.skipif(not hasattr(PackedSeqParams, "tokens_per_sample"), reason="this Megatron-Core has neither layout")
@pytest.mark.parametrize("contiguous", [False, True])
def test_folded_samples_and_contiguous_context_shards(contiguous):
    if contiguous:
        pytest.importorskip("megatron.core.transformer.moe.moe_layer_config")
    run_ranks(2, one_run_a_rank, contiguous)
