"""The flags of published configurations run at the furthest step that honours them, and give stock's curve."""

import pytest
from megatron.core.datasets.gpt_dataset import MockGPTLowLevelDataset

from integration.launch.jobs import largest_gap, ours, stock, training
from integration.megatron.models import case
from integration.ranks import run_ranks

SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
EXPERTS = "--expert-model-parallel-size 2"
QWEN3 = "--qk-layernorm --group-query-attention --num-query-groups 1 --moe-router-dtype fp32 --moe-aux-loss-coeff 0.1"
DEEPSEEK = """--num-experts 8 --moe-router-topk 4 --moe-router-num-groups 4 --moe-router-group-topk 2
--moe-router-score-function sigmoid --moe-router-pre-softmax --moe-router-topk-scaling-factor 2.5
--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.01 --moe-router-dtype fp32 --moe-layer-freq [0,1]
--moe-shared-expert-intermediate-size 8 --mtp-num-layers 1 --moe-router-load-balancing-type none"""
KIMI = """--moe-router-score-function sigmoid --moe-router-load-balancing-type quantile_balancing
--moe-router-quantile-balancing-estimation-scope global_batch --activation-func-tanh-clamp-scale 4
--activation-func-tanh-clamp-scale-linear 25 --moe-shared-expert-intermediate-size 8"""
OWN = "--spec integration.launch.own_specs"
OURS = {"PluginRouter", "DispatcherAdapter", "PluginSequentialMLP"}
STOCK_DISPATCHER = {"PluginRouter", "MoEAlltoAllTokenDispatcher", "PluginSequentialMLP"}
BALANCED = OURS - {"PluginRouter"} | {"TopKRouter"}
FP32, BF16 = 1e-5, 4 * 2**-7
# Flags, the parts that they leave us, and how close the curve must be.
JOBS = {
    "deepseek": (f"{EXPERTS} {SHARDED} {DEEPSEEK}", OURS, FP32),
    "qwen3": (f"{EXPERTS} {SHARDED} {QWEN3} --bf16 --grad-reduce-in-bf16", OURS, BF16),
}
STAGES = "--pipeline-model-parallel-size 2"
MORE_JOBS = {
    "overlap schedule": (f"{EXPERTS} {QWEN3} --bf16 --overlap-moe-expert-parallel-comm", STOCK_DISPATCHER, BF16),
    "forced balancing": (f"{EXPERTS} {SHARDED} {QWEN3} --moe-router-force-load-balancing", OURS, FP32),
    "sinkhorn": (f"{EXPERTS} --moe-router-load-balancing-type sinkhorn", OURS, FP32),
    "Kimi K3": (f"{EXPERTS} {SHARDED} {KIMI}", OURS, FP32),
    "quantile by microbatch": (f"{EXPERTS} --moe-router-load-balancing-type quantile_balancing", BALANCED, FP32),
    "router scores": (f"{EXPERTS} --moe-router-score-function sqrtsoftplus", OURS, FP32),
    "a stage with only MTP": (f"{DEEPSEEK} {STAGES} --pipeline-model-parallel-layout Ett|mL", OURS, FP32),
    "interleaved": (f"--num-layers 4 {STAGES} --num-layers-per-virtual-pipeline-stage 1", OURS, FP32),
    "per token": (f"{EXPERTS} {QWEN3} --calculate-per-token-loss --moe-z-loss-coeff 0.1", OURS, FP32),
    "evaluation": (f"{EXPERTS} {DEEPSEEK} --eval-iters 1 --eval-interval 2", OURS, FP32),
    "recompute": (f"{EXPERTS} {DEEPSEEK} --recompute-granularity selective --recompute-modules moe", OURS, FP32),
    "tensor ranks": (f"--tensor-model-parallel-size 2 --sequence-parallel {OWN} with_norm", OURS, FP32),
    # Stock's loss counts routes without the bias and the group limit. This is its published coefficient.
    "deepseek's loss": (
        f"{DEEPSEEK} --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4",
        OURS,
        FP32,
    ),
}


def against_stock(folder, jobs, asked=""):
    for index, (name, (flags, parts, tolerance)) in enumerate(jobs.items()):
        with case(name):
            job = f"{flags} --train-iters 5 --save-interval 1"
            stock(f"{job} --save {folder}/{index} --exit-interval 1")
            job += f" --load {folder}/{index}"
            theirs, mine = stock(job), ours(f"{job} --tensorboard-dir {folder}/{index}/log {asked}")
            assert list(mine.grad_norm) == [2, 3, 4, 5]
            assert mine.parts == parts
            assert largest_gap(mine, theirs) <= tolerance


@pytest.mark.parametrize("jobs", [JOBS, pytest.param(MORE_JOBS, marks=pytest.mark.slow)], ids=["published", "further"])
def test_each_job_follows_stock(tmp_path, jobs):
    run_ranks(2, against_stock, tmp_path, jobs)


def exact(folder, layout, one_microbatch, schedule):
    """With one microbatch a step, stock's global loss is the exact one."""
    job = f"{layout} {SHARDED} --moe-router-load-balancing-type global_aux_loss --moe-aux-loss-coeff 1 --train-iters 3"
    job += " --dist-ckpt-optim-fully-reshardable"  # Megatron's default format does not load under another schedule.
    stock(f"{job} --save-interval 1 --save {folder} --exit-interval 1")
    job += f" --load {folder}"
    whole, lookup = stock(f"{job} --micro-batch-size {one_microbatch}"), training.train_step
    prepassed = ours(f"{job} {schedule} --plugin moe.balance.scope=exact_global")
    assert training.train_step is lookup
    assert largest_gap(prepassed, whole) < FP32 < largest_gap(ours(job), whole) / 10


@pytest.mark.parametrize(
    "job",
    [
        (EXPERTS, 4, ""),
        pytest.param((STAGES, 8, ""), marks=pytest.mark.slow),
        pytest.param(
            (f"{STAGES} --num-layers 4", 8, "--num-layers-per-virtual-pipeline-stage 1"), marks=pytest.mark.slow
        ),
    ],
    ids=["experts", "stages", "interleaved"],
)
def test_the_exact_loss_over_microbatches_equals_stocks_over_one(tmp_path, job):
    run_ranks(2, exact, tmp_path, *job)


def latent_attention(folder):
    job = f"""{OWN} with_norm --train-iters 4 --save-interval 1 --no-save-optim --no-load-optim --no-load-rng
    --moe-router-load-balancing-type none --multi-latent-attention --kv-lora-rank 8 --qk-head-dim 6 --v-head-dim 10
    --qk-pos-emb-head-dim 8 --rope-type rope --make-vocab-size-divisible-by 32"""
    ours(f"{job} --save {folder} --exit-interval 1")
    job += f" --load {folder}"
    return largest_gap(ours(f"{job} --tensor-model-parallel-size 2 --sequence-parallel"), ours(job))


def test_latent_attention_trains_alike_on_one_and_two_tensor_ranks(tmp_path):
    assert max(run_ranks(2, latent_attention, tmp_path)) < FP32


def packed(folder):
    """Without attention, packing changes nothing in stock, whose loss takes a whole sample for one sequence."""
    MockGPTLowLevelDataset.max_sequence_length = 8  # Several documents a sample.
    job = f"{OWN} without_attention --train-iters 3 --moe-router-load-balancing-type seq_aux_loss"
    job += " --moe-aux-loss-coeff 1"
    stock(f"{job} --save-interval 1 --save {folder} --exit-interval 1")
    job += f" --load {folder}"
    theirs = stock(job)
    job += " --dataloader-inter-document-masking"
    by_document = "--moe-router-load-balancing-type none --plugin moe.balance.scope=instance moe.balance.coeff=1"
    gaps = [largest_gap(ours(flags), theirs) for flags in (job, f"{job} {by_document}")]
    assert gaps[0] < FP32 < gaps[1] / 10, gaps


def test_a_packed_job_keeps_stocks_sequence_loss(tmp_path):
    run_ranks(1, packed, tmp_path)


def over_context_ranks(folder):
    """Without attention, neither packing nor context ranks can change a token's loss."""
    job = f"""{OWN} without_attention --train-iters 4 --save-interval 1 --calculate-per-token-loss
    --moe-router-load-balancing-type global_aux_loss --global-batch-size 4 --plugin moe.balance.coeff=0.1"""
    whole = ours(f"{job} --save {folder}")
    job += f" --load {folder} --ckpt-step 1"
    packed = ours(f"{job} --dataloader-inter-document-masking")
    return largest_gap(packed, whole), largest_gap(ours(f"{job} --context-parallel-size 2 --micro-batch-size 4"), whole)


@pytest.mark.slow
def test_the_launcher_packs_and_shards_a_batch_without_changing_it(tmp_path):
    assert max(run_ranks(2, over_context_ranks, tmp_path)[-1]) < FP32


WITH_ENGINE = f"{EXPERTS} {SHARDED} {QWEN3} --bf16 --transformer-impl transformer_engine --moe-grouped-gemm"
KEPT = OURS - {"PluginSequentialMLP"} | {"TEGroupedMLP"}  # Nothing has been timed, so `auto` keeps these.
GRAPHS = "--cuda-graph-impl transformer_engine --te-rng-tracker --cuda-graph-warmup-steps 1 --cuda-graph-modules"
LOCAL_GRAPHS = GRAPHS.replace("transformer_engine", "local")
GRAPHED = {"TopKRouter", "MoEAlltoAllTokenDispatcher", "TEGroupedMLP"}
FIXED = "--moe-expert-capacity-factor 4 --moe-pad-expert-input-to-capacity --no-check-for-nan-in-loss-and-grad"
# The graphed jobs also pass the check of counted tokens in each step, or they would stop.
GPU_JOBS = {
    "fusions": (
        f"{WITH_ENGINE} --moe-permute-fusion --moe-router-fusion",
        KEPT - {"PluginRouter"} | {"TopKRouter"},
        BF16,
    ),
    "precision-aware": (f"{WITH_ENGINE} --use-precision-aware-optimizer --exp-avg-dtype bf16", KEPT, BF16),
    "graphs over attention": (f"{WITH_ENGINE} {GRAPHS} attn", KEPT, BF16),
    "graphs over the router": (f"{WITH_ENGINE} {GRAPHS} attn moe_router moe_preprocess", GRAPHED, BF16),
    "local graphs": (f"{WITH_ENGINE} {LOCAL_GRAPHS} attn moe_router moe_preprocess", GRAPHED, BF16),
    "the whole iteration": (f"{WITH_ENGINE} {FIXED} {LOCAL_GRAPHS} full_iteration", GRAPHED, BF16),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_JOBS)
def test_flags_that_need_a_gpu(tmp_path, name):
    pytest.importorskip("transformer_engine")
    flags, parts, tolerance = GPU_JOBS[name]
    wide = "--hidden-size 128 --ffn-hidden-size 128 --moe-ffn-hidden-size 64 --init-method-std 0.05"
    run_ranks(2, against_stock, tmp_path, {name: (f"{flags} {wide}", parts, tolerance)}, backend="nccl")


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [GRAPHS, LOCAL_GRAPHS], ids=["engine", "local"])
def test_our_router_and_a_capacity_inside_a_graph(tmp_path, graphs):
    pytest.importorskip("transformer_engine")
    job = f"{WITH_ENGINE} {graphs} moe_router --hidden-size 128 --moe-ffn-hidden-size 64 --init-method-std 0.05"
    # Megatron's local graphs always hold the alltoall dispatcher's first stage too, which rules out a capacity.
    asked = "--plugin router=ours" + " moe.capacity.policy=rank moe.capacity.factor=2" * (graphs == GRAPHS)
    jobs = {"graphed": (job, GRAPHED - {"TopKRouter"} | {"PluginRouter"}, BF16)}
    run_ranks(2, against_stock, tmp_path, jobs, asked, backend="nccl")
