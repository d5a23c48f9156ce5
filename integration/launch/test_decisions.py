"""Whole jobs through Megatron's own parser and the launcher's decision, as dry runs in one process."""

import os
import warnings

import pytest
from megatron.core import utils
from megatron.core.transformer.moe import moe_utils

from integration.launch.jobs import MODEL, fresh_trainer, launch, ours, read_settings
from integration.megatron.models import case
from integration.ranks import run_ranks
from moe_plugin import ConfigError

# The settings of Megatron-LM's MoE recipes, apart from those for logs and the learning rate.
COMMON = """--normalization RMSNorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --qk-layernorm
--position-embedding-type rope --kv-channels 128 --seq-length 4096 --max-position-embeddings 4096 --mock-data
--tokenizer-type NullTokenizer --vocab-size 128000 --no-create-attention-mask-in-dataloader --micro-batch-size 1
--train-iters 10 --lr 1e-4 --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather
--sequence-parallel --expert-tensor-parallel-size 1 --moe-router-topk 8 --moe-router-dtype fp32 --moe-grouped-gemm
--moe-token-dispatcher-type flex --moe-flex-dispatcher-backend hybridep --moe-permute-fusion --moe-router-fusion
--moe-router-force-load-balancing --cross-entropy-loss-fusion --enable-experimental --auto-detect-ckpt-format
--load absent --no-load-optim --save-interval 500 --tensorboard-dir log"""
QWEN3 = f"""{COMMON} --num-layers 48 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 32
--group-query-attention --num-query-groups 4 --num-experts 128 --moe-ffn-hidden-size 768 --moe-aux-loss-coeff 1e-3
--expert-model-parallel-size 8 --global-batch-size 256"""
DEEPSEEK = f"""{COMMON} --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
--multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --num-experts 256 --moe-layer-freq [0]*3+[1]*58
--moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048 --moe-router-load-balancing-type seq_aux_loss
--moe-aux-loss-coeff 1e-4 --moe-router-score-function sigmoid --moe-router-pre-softmax --moe-router-num-groups 8
--moe-router-group-topk 4 --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias --mtp-num-layers 1
--moe-router-bias-update-rate 1e-3 --pipeline-model-parallel-size 4 --expert-model-parallel-size 64
--pipeline-model-parallel-layout Et*4|(tttt|)*14tmL --global-batch-size 8192 --delay-wgrad-compute
--overlap-moe-expert-parallel-comm --recompute-granularity selective --recompute-modules mla_up_proj
--fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather --moe-router-padding-for-quantization
--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"""
GRAPHS = "--cuda-graph-impl transformer_engine --te-rng-tracker --cuda-graph-modules attn"
STOCK = ("takes no step: the job runs as stock", "monitor     off", "--cuda-graph-modules attn.")
PUBLISHED = [
    (QWEN3, ("takes the Route step", "held back by moe_token_dispatcher_type=flex", "experts     Transformer Engine")),
    (f"{QWEN3} --plugin moe.experts=grouped_mm", ("takes the Compute step", "experts     ours (grouped_mm)")),
    (f"{QWEN3} --save run", ("takes the Route step", "balance.scope=microbatch balance.coeff=0.001")),
    (f"{QWEN3} --fp8-format e4m3 {GRAPHS} moe_router moe_preprocess", STOCK),
    (f"{DEEPSEEK} {GRAPHS} moe_router moe_preprocess", STOCK),
    (
        f"{DEEPSEEK} {GRAPHS}",
        ("takes the Route step", "fp8=e4m3", "merge.routed=2.5", "bias.rate=0.001", "num_groups=8 group_top_k=4"),
    ),
]
REFUSED = [
    ("--num-attention-heads 3", r"Megatron refuses the job's flags \(arguments.py:\d+\): .*num_attention_heads"),
    ("--spec integration.launch.own_specs olmo", "already has our layer"),
    ("--logits-load-dir teacher --plugin moe.balance.scope=exact_global moe.balance.coeff=1", "offline distillation"),
]


def dry_run(flags, ranks):
    words = f"{flags} {'--plugin' * ('--plugin' not in flags)} dry_run=true".split()
    with fresh_trainer() as run:
        os.environ["WORLD_SIZE"] = str(ranks)
        launch(words, read_settings(words))
    return run.printed


def decisions():
    for flags, refusal in REFUSED:
        with pytest.raises(ConfigError, match=refusal):
            dry_run(f"{MODEL} --train-iters 1 {flags}", 1)
    with pytest.raises(ConfigError, match="already has our layer"):  # This one shows only when it is built.
        ours("--train-iters 1 --spec integration.launch.own_specs by_install")

    with warnings.catch_warnings(record=True) as heard:
        dry_run(f"{MODEL.replace('--mock-data', '')} --train-iters 1", 1)
    assert any("No data source is declared" in str(warning.message) for warning in heard)

    # The parser asks Transformer Engine only for its version, and whether it has the fused permutations.
    utils._te_version = max(utils.get_te_version(), utils.PkgVersion("2.14"))
    for name, function in vars(moe_utils).items():
        if name.startswith("fused_") and function is None:
            setattr(moe_utils, name, NotImplemented)
    for flags, expected in PUBLISHED:
        with case(flags[-60:]):
            printed = dry_run(flags, 256)
            assert [words for words in expected if words not in printed] == [], printed


def test_the_published_jobs_take_their_steps_and_bad_ones_are_refused():
    run_ranks(1, decisions)
