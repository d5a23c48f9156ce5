"""A job moves to the plugin in the middle of a run, and back, and its curve goes on."""

import importlib.util

import pytest
from megatron.core.dist_checkpointing.core import CheckpointingException

from integration.launch.jobs import largest_gap, ours, stock
from integration.ranks import run_ranks
from moe_plugin import ConfigError

LAYOUT = "--expert-model-parallel-size 2 --pipeline-model-parallel-size 2 --use-distributed-optimizer"
# Buckets small enough that each buffer has several, with padding between them.
OVERLAP = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 300"
GLOBAL = "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.1"
STOCK_PARTS = {"TopKRouter", "MoEAlltoAllTokenDispatcher", "SequentialMLP"}
PARTS = {
    "route": {"PluginRouter", "MoEAlltoAllTokenDispatcher", "SequentialMLP"},
    "compute": {"PluginRouter", "DispatcherAdapter", "PluginSequentialMLP"},
}
CURVE = 1e-5


def there_and_back(folder):
    job = f"{LAYOUT} {OVERLAP} {GLOBAL} --train-iters 30 --save-interval 10"
    straight, runs = stock(f"{job} --save {folder}/straight"), {}
    resume = f"--load {folder}/straight --ckpt-step 10"
    for step in PARTS:
        moved = ours(f"{job} {resume} --save {folder}/{step} --exit-interval 20 --plugin step={step}")
        runs[step] = straight, moved, stock(f"{job} --load {folder}/{step}")
    unconverted = ours(f"{job} {resume} --exit-interval 11 --plugin moe.balance.coeff=0.1")
    assert largest_gap(unconverted, straight) > 10 * CURVE  # The comparison can tell.
    return runs


@pytest.fixture(scope="module")
def handovers(tmp_path_factory):
    return run_ranks(4, there_and_back, tmp_path_factory.mktemp("handover"))


@pytest.mark.parametrize("step", PARTS)
def test_ten_stock_ten_ours_and_ten_stock_follow_thirty_stock(handovers, step):
    ranks = [runs[step] for runs in handovers]
    straight, moved, back = ranks[-1]
    assert (straight.parts, moved.parts, back.parts) == (STOCK_PARTS, PARTS[step], STOCK_PARTS)
    assert [*moved.loss, *back.loss] == list(range(11, 31))
    assert straight.loss[30] < straight.loss[1] - 0.1
    assert largest_gap(moved, straight) < CURVE and largest_gap(back, straight) < CURVE
    assert "balance.scope=online_global balance.coeff=0.05 (stock applies 1/2" in ranks[0][1].printed


SHORT = "--expert-model-parallel-size 2 --train-iters 6 --save-interval 2 --moe-aux-loss-coeff 0.1"
MUON = "--optimizer muon --muon-fp32-matmul-prec high"  # By default it rounds to bf16, which magnifies any gap.
needs_muon = pytest.mark.skipif(not importlib.util.find_spec("emerging_optimizers"), reason="needs Emerging-Optimizers")


def in_format(folder, flags):
    job = f"{SHORT} {flags}"
    straight = stock(f"{job} --save {folder}/straight")
    moved = ours(f"{job} --load {folder}/straight --ckpt-step 2 --save {folder}/ours --exit-interval 4")
    return straight, moved, stock(f"{job} --load {folder}/ours")


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param(MUON, marks=needs_muon),
        pytest.param(f"{MUON} --use-distributed-optimizer --bf16", marks=[needs_muon, pytest.mark.slow]),
        pytest.param("", marks=pytest.mark.slow),
        pytest.param("--ckpt-format torch --use-distributed-optimizer", marks=pytest.mark.slow),
        pytest.param("--use-distributed-optimizer --dist-ckpt-optim-fully-reshardable", marks=pytest.mark.slow),
    ],
)
def test_stock_ours_stock_with_other_optimizers_and_formats(tmp_path, flags):
    straight, moved, back = run_ranks(2, in_format, tmp_path, flags)[0]
    assert moved.parts == PARTS["compute"] and [*moved.loss, *back.loss] == [3, 4, 5, 6]
    tolerance = 4 * 2**-7 if "--bf16" in flags else CURVE
    assert largest_gap(moved, straight) < tolerance and largest_gap(back, straight) < tolerance


def with_a_new_bias(folder):
    job = "--train-iters 2 --save-interval 1 --dist-ckpt-strictness raise_unexpected"
    stock(f"{job} --save {folder} --exit-interval 1")
    assert list(ours(f"{job} --load {folder} --plugin moe.bias.rate=0.01").loss) == [2]
    with pytest.raises(CheckpointingException, match="q_layernorm") as refusal:
        ours(f"{job} --load {folder} --qk-layernorm --plugin moe.bias.rate=0.01")
    assert "expert_bias" not in str(refusal.value)


def test_a_new_bias_is_the_only_key_that_a_strict_load_may_miss(tmp_path):
    run_ranks(1, with_a_new_bias, tmp_path)


def conventions(folder):
    # The first stage, whose rank writes the checkpoint's metadata, has no MoE layer.
    job = "--pipeline-model-parallel-size 2 --moe-layer-freq [0,1] --train-iters 2 --save-interval 1"
    stock(f"{job} --save {folder}/stock")
    resume = f"{job} --load {folder}/stock --ckpt-step 1"
    with pytest.raises(ConfigError, match=r"trained with routed_scale=1.0 and this job has routed_scale=2.0"):
        ours(f"{resume} --plugin moe.merge=olmo")
    changed = ours(f"{resume} --save {folder}/olmo --plugin moe.merge=olmo moe.bias.rate=0.01 check_checkpoint=false")
    assert list(changed.grad_norm) == [2]

    resume = f"{job} --load {folder}/olmo --plugin dry_run=true"
    ours(f"{resume} moe.merge=olmo moe.bias.rate=0.01")
    for settings, difference in [
        ("", "routed_scale=2.0, biased=True"),
        ("step=watch", "routed_scale=2.0, biased=True"),
        ("moe.merge=olmo moe.bias.rate=0.01 moe.score=sigmoid", "score=topk_softmax and"),
    ]:
        with pytest.raises(ConfigError, match=f"trained with {difference}"):
            ours(f"{resume} {settings}")


def test_a_checkpoint_of_another_score_or_merge_is_refused_on_every_rank(tmp_path):
    run_ranks(2, conventions, tmp_path)
