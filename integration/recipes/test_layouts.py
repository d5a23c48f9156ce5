"""A run does not depend on its layout, its microbatch size or its dispatcher."""

import pytest

from integration.recipes.runs import assert_same_curve, command, metrics, train

NO_LOSS = "moe.balance.coeff=0"
# Everything that could tie a run to its layout: a global loss, the controller, a dense layer and tied embeddings.
EXACT = (
    "moe.balance.scope=exact_global moe.balance.coeff=0.1 moe.bias.rate=0.01 model.layers=4 model.dense_layers=2 "
    "model.tie_embeddings=true model.qk_norm=true model.kv_heads=2 moe.shared_gate=true"
)
LATENT = "moe.preset=nemotron_3 moe.latent_size=8 moe.latent_norm=true "
LATENT += "moe.bias.controller=quantile moe.bias.rate=0 moe.balance.scope=exact_global"
OVERLAPPED = "parallel.distributed_optimizer=true parallel.overlap_grad_reduce=true parallel.overlap_param_gather=true"
LAYOUTS = {
    1: [
        (NO_LOSS, "train.micro_batch=8 model.recompute=full"),
        (NO_LOSS, "moe.dispatcher=megatron moe.experts=megatron"),
        (EXACT, "train.micro_batch=8"),
        (EXACT, "train.micro_batch=1 model.recompute=selective parallel.distributed_optimizer=true"),
    ],
    2: [
        (NO_LOSS, ""),
        (NO_LOSS, "parallel.expert=2 moe.dispatcher=alltoall"),
        (NO_LOSS, "parallel.expert=2 moe.dispatcher=megatron"),
        (NO_LOSS, "parallel.tensor=2 moe.experts=megatron"),
        (EXACT, f"parallel.expert=2 moe.dispatcher=rowwise model.recompute=full {OVERLAPPED}"),
        (EXACT, "parallel.tensor=2 train.micro_batch=4"),
        (EXACT, "parallel.pipeline=2"),
        (LATENT, "parallel.tensor=2 parallel.expert=2 moe.capacity.policy=rank moe.capacity.overflow=lend"),
        (LATENT, "parallel.tensor=2 parallel.expert_tensor=2 model.recompute=moe"),
        (LATENT, f"parallel.expert=2 moe.dispatcher=rowwise {OVERLAPPED}"),
    ],
    4: [
        (NO_LOSS, "parallel.expert=4 moe.dispatcher=allgather moe.capacity.policy=rank moe.capacity.factor=4"),
        (EXACT, f"parallel.expert=2 parallel.pipeline=2 moe.dispatcher=allgather model.recompute=moe {OVERLAPPED}"),
        (
            EXACT,
            f"parallel.expert=2 parallel.pipeline=2 parallel.virtual_pipeline=2 moe.dispatcher=rowwise {OVERLAPPED}",
        ),
        (EXACT, "parallel.expert=2 parallel.tensor=2 parallel.expert_tensor=2 moe.dispatcher=alltoall"),
        (EXACT, "parallel.expert=2 parallel.tensor=2 moe.dispatcher=rowwise train.micro_batch=4"),
    ],
}


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    folders = {recipe: tmp_path_factory.mktemp("reference") for recipe in (NO_LOSS, EXACT, LATENT)}
    train(1, *(command(folder, recipe) for recipe, folder in folders.items()))
    return {recipe: metrics(folder) for recipe, folder in folders.items()}


# The others repeat what integration/megatron shows on raw gradients, or combine these.
QUICK = {1: (3,), 2: (4, 7), 4: (2,)}


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["quick", "rest"])
@pytest.mark.parametrize("world", LAYOUTS)
def test_first_steps_equal_one_rank(world, quick, references, tmp_path):
    cases = {tmp_path / str(i): case for i, case in enumerate(LAYOUTS[world]) if (i in QUICK[world]) == quick}
    train(world, *(command(folder, " ".join(case)) for folder, case in cases.items()))
    keys = ("loss", "grad_norm", "val_loss", "imbalance", "balance_loss", "balance_loss_weighted")
    for folder, (recipe, layout) in cases.items():
        assert_same_curve(metrics(folder), references[recipe], keys=keys, name=layout)
