"""The settings of the 14 tuned jobs in `examples/moe_recipes` of NVIDIA's Megatron-LM, at commit d48bd6b.

Those for logs, the learning rate and SM counts are left out. Mock data, `--save` and `--load` are added.
"""

from dataclasses import dataclass

COMMON = """--normalization RMSNorm --swiglu --disable-bias-linear --untie-embeddings-and-output-weights --qk-layernorm
--position-embedding-type rope --sequence-parallel --expert-tensor-parallel-size 1 --use-distributed-optimizer --bf16
--moe-router-dtype fp32 --auto-detect-ckpt-format --dist-ckpt-strictness log_all"""
FULL_SIZE = """--kv-channels 128 --seq-length 4096 --max-position-embeddings 4096 --moe-router-topk 8 --mock-data
--tokenizer-type NullTokenizer --vocab-size 128000 --no-create-attention-mask-in-dataloader --train-iters 10 --lr 1e-4
--moe-grouped-gemm --moe-permute-fusion --moe-router-fusion --moe-token-dispatcher-type flex --enable-experimental
--cross-entropy-loss-fusion --cross-entropy-fusion-impl te --save-interval 500 --save run --load run"""

QWEN3 = "--group-query-attention --num-query-groups 4 --num-experts 128 --moe-aux-loss-coeff 1e-3 --finetune"
QWEN3_30B = f"{QWEN3} --num-layers 48 --hidden-size 2048 --num-attention-heads 32 --moe-ffn-hidden-size 768"
QWEN3_235B = f"""{QWEN3} --num-layers 94 --hidden-size 4096 --num-attention-heads 64 --moe-ffn-hidden-size 1536
--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split --no-load-optim"""
DEEPSEEK_ROUTER = """--moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-4 --moe-router-pre-softmax
--moe-router-score-function sigmoid --moe-router-topk-scaling-factor 2.5 --moe-router-enable-expert-bias
--moe-router-bias-update-rate 1e-3 --mtp-num-layers 1"""
DEEPSEEK = f"""{DEEPSEEK_ROUTER} --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128
--multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --num-experts 256 --moe-layer-freq [0]*3+[1]*58
--moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048 --moe-router-num-groups 8
--moe-router-group-topk 4 --no-save-optim --no-load-optim --no-check-for-nan-in-loss-and-grad"""

OVERLAP = "--overlap-moe-expert-parallel-comm --delay-wgrad-compute"
BUCKETS = "--overlap-grad-reduce --overlap-param-gather"
MXFP8 = "--fp8-format e4m3 --fp8-recipe mxfp8"
LEAN = "--fp8-param-gather --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
BLOCKWISE = f"--fp8-format e4m3 --fp8-recipe blockwise {LEAN}"
BLACKWELL = f"{MXFP8} {LEAN} {BUCKETS} --reuse-grad-buf-for-mxfp8-param-ag --moe-router-padding-for-quantization"
GRAPHS = "--cuda-graph-impl transformer_engine --te-rng-tracker --cuda-graph-scope"
PARTIAL = f"{GRAPHS} attn moe_router moe_preprocess"
WHOLE = """--cuda-graph-impl local --cuda-graph-scope full_iteration --no-check-for-nan-in-loss-and-grad
--moe-paged-stash --use-transformer-engine-op-fuser --moe-pad-experts-for-cuda-graph-inference
--moe-mlp-glu-interleave-size 32 --moe-expert-rank-capacity-factor"""
RECOMPUTE = "--recompute-granularity selective --recompute-modules"
STAGES = "--pipeline-model-parallel-layout Et*4|(tttt|)*14tmL"
CHUNKS = "--num-layers-per-virtual-pipeline-stage"


@dataclass(frozen=True)
class Tuned:
    model: str
    ranks: int
    layout: tuple[int, int, int]  # tensor, pipeline and expert ranks
    batch: tuple[int, int]  # micro and global
    backend: str
    tuning: str

    @property
    def flags(self):
        sizes = (
            "tensor-model-parallel",
            "pipeline-model-parallel",
            "expert-model-parallel",
            "micro-batch",
            "global-batch",
        )
        layout = " ".join(f"--{name}-size {size}" for name, size in zip(sizes, self.layout + self.batch, strict=True))
        return f"{COMMON} {FULL_SIZE} {self.model} {layout} --moe-flex-dispatcher-backend {self.backend} {self.tuning}"


def _qwen3_235b(ranks, layout, batch, backend, tuning):
    return Tuned(QWEN3_235B, ranks, layout, batch, backend, f"{OVERLAP} {tuning}")


def _deepseek(ranks, layout, batch, backend, tuning):
    return Tuned(DEEPSEEK, ranks, layout, batch, backend, f"{OVERLAP} {tuning}")


TUNED = {
    "deepseek_v3-b200": _deepseek(
        256, (1, 8, 32), (1, 2048), "deepep", f"{BLACKWELL} {STAGES} {RECOMPUTE} mla_up_proj mlp"
    ),
    "deepseek_v3-gb300": _deepseek(256, (1, 4, 64), (1, 8192), "hybridep", f"{BLACKWELL} {STAGES} {PARTIAL}"),
    "deepseek_v3-h100": _deepseek(
        1024,
        (2, 8, 64),
        (1, 8192),
        "deepep",
        f"""{BLOCKWISE} --pipeline-model-parallel-layout Et*3|(tt|)*29m|L {RECOMPUTE} mla_up_proj mlp
        --moe-router-padding-for-fp8""",
    ),
    "qwen3_235b-b200": _qwen3_235b(128, (2, 4, 16), (3, 3072), "deepep", f"{BLACKWELL} {CHUNKS} 2"),
    "qwen3_235b-b300": _qwen3_235b(128, (2, 1, 16), (3, 9216), "hybridep", f"{BLACKWELL} {GRAPHS} attn moe_router"),
    "qwen3_235b-gb200-whole": _qwen3_235b(128, (1, 1, 64), (1, 8192), "hybridep", f"{BLACKWELL} {WHOLE} 1.2"),
    "qwen3_235b-gb200-partial": _qwen3_235b(128, (1, 1, 64), (1, 8192), "hybridep", f"{BLACKWELL} {PARTIAL}"),
    "qwen3_235b-gb300": _qwen3_235b(128, (1, 1, 64), (1, 8192), "hybridep", f"{BLACKWELL} {WHOLE} 1.2"),
    "qwen3_235b-h100-bf16": _qwen3_235b(
        256,
        (2, 8, 32),
        (1, 2048),
        "hybridep",
        f"{CHUNKS} 3 {RECOMPUTE} moe_act layernorm {GRAPHS} moe_router moe_preprocess",
    ),
    "qwen3_30b-gb200-bf16": Tuned(QWEN3_30B, 16, (1, 1, 16), (4, 512), "hybridep", "--no-load-optim"),
    "qwen3_30b-gb200-whole": Tuned(QWEN3_30B, 16, (1, 1, 16), (4, 512), "hybridep", f"{MXFP8} {WHOLE} 1.5"),
    "qwen3_30b-gb200-partial": Tuned(QWEN3_30B, 16, (1, 1, 16), (4, 512), "hybridep", f"{MXFP8} {PARTIAL}"),
    "qwen3_30b-h100-bf16": Tuned(QWEN3_30B, 32, (1, 1, 8), (1, 256), "hybridep", BUCKETS),
    "qwen3_30b-h100-fp8": Tuned(QWEN3_30B, 32, (1, 1, 8), (1, 256), "hybridep", f"{BUCKETS} {BLOCKWISE} {PARTIAL}"),
}
