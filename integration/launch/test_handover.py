"""A job moves to the plugin in the middle of a run, and back, and its curve goes on."""

import pytest

from integration.launch.jobs import RESHARDABLE, largest_gap, ours, stock
from integration.megatron.models import case
from integration.ranks import run_ranks
from moe_plugin import ConfigError

LAYOUT = "--expert-model-parallel-size 2 --pipeline-model-parallel-size 2 --use-distributed-optimizer"
# Buckets small enough that each buffer has several, with padding between them.
OVERLAP = "--overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 300"
GLOBAL = "--moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 0.1"
STOCK_PARTS = {"TopKRouter", "MoEAlltoAllTokenDispatcher", "SequentialMLP"}
PARTS = {
    "route": {"PluginRouter", "MoEAlltoAllTokenDispatcher", "SequentialMLP"},
    "compute": {"PluginRouter", "DispatcherAdapter", "StackedExperts"},
}
CURVE = 1e-5


def there_and_back(folder):
    job = f"{LAYOUT} {OVERLAP} {GLOBAL} --train-iters 30 --save-interval 10"
    straight, runs = stock(f"{job} {RESHARDABLE} --save {folder}/straight"), {}
    resume = f"--load {folder}/straight --ckpt-step 10"
    # Our router alone needs no flag, so it hands the job back in the optimizer's default format.
    for step, saving in (("route", ""), ("compute", RESHARDABLE)):
        moved = ours(f"{job} {saving} {resume} --save {folder}/{step} --exit-interval 20 --plugin step={step}")
        runs[step] = straight, moved, stock(f"{job} {saving} --load {folder}/{step}")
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


SHORT = "--expert-model-parallel-size 2 --train-iters 4 --save-interval 2 --moe-aux-loss-coeff 0.1"


def tied(folder, flags, refusal):
    job = f"{SHORT} {flags}"
    straight = stock(f"{job} --save {folder}")
    resume = f"{job} --load {folder} --ckpt-step 2"
    # The flag on the new job does not change what the old one saved.
    for extra in ("", RESHARDABLE):
        with pytest.raises(ConfigError, match=refusal):
            ours(f"{resume} {extra} --plugin moe.experts=torch")
    moved = ours(resume)
    assert "SequentialMLP" in moved.parts and "DispatcherAdapter" in moved.parts
    assert largest_gap(moved, straight) < CURVE


@pytest.mark.parametrize(
    ("flags", "refusal"),
    [
        ("--use-distributed-optimizer", RESHARDABLE),
        pytest.param("--ckpt-format torch", "torch_dist", marks=pytest.mark.slow),
    ],
)
def test_a_format_that_cannot_carry_over_is_refused_or_keeps_stocks_experts(tmp_path, flags, refusal):
    run_ranks(2, tied, tmp_path, flags, refusal)


def further_formats(folder):
    job = SHORT
    stock(f"{job} --use-distributed-optimizer --save {folder}/buffers")
    with pytest.raises(ConfigError, match=f"dp_reshardable format.*{RESHARDABLE}"):  # Here only the layer can tell.
        own = f"--spec integration.launch.own_specs by_install --load {folder}/buffers"
        stock(f"{job} --use-distributed-optimizer {RESHARDABLE} {own}")
    weights_only = ours(f"{job} --use-distributed-optimizer {RESHARDABLE} --load {folder}/buffers --finetune")
    assert "StackedExperts" in weights_only.parts

    with case("a job that saves no optimizer state"):
        bare = f"{job} --use-distributed-optimizer --no-save-optim --no-load-optim --save {folder}/bare"
        assert "StackedExperts" in ours(f"{bare} --load {folder}/buffers --ckpt-step 2").parts
        assert list(stock(f"{bare} --load {folder}/bare --ckpt-step 4 --train-iters 5").loss) == [5]

    with case("Adam without the distributed optimizer"):
        straight = stock(f"{job} --train-iters 6 --save {folder}/plain")
        moved = ours(
            f"{job} --train-iters 6 --load {folder}/plain --ckpt-step 2 --save {folder}/ours --exit-interval 4"
        )
        back = stock(f"{job} --train-iters 6 --load {folder}/ours")
        assert "StackedExperts" in moved.parts
        assert largest_gap(moved, straight) < CURVE and largest_gap(back, straight) < CURVE


@pytest.mark.slow
def test_further_formats(tmp_path):
    run_ranks(2, further_formats, tmp_path)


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
