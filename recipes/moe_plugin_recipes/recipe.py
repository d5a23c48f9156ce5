"""A recipe's keys, their defaults, and what must hold between them. Nothing here imports PyTorch."""

import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from moe_plugin import ConfigError, MoEConfig
from moe_plugin.config import MAX_ROUTES, MAX_WIDTH
from moe_plugin.config.fields import Options
from moe_plugin.diagnostics.options import Monitoring
from moe_plugin_recipes.attention import LatentAttention, RopeScaling
from moe_plugin_recipes.data import DataConfig
from moe_plugin_recipes.data.config import MAX_VOCAB_SIZE

RECIPE_VERSION = 1
MAX_LAYERS = 1024
VOCABULARY_MULTIPLE = 128
_MODEL_WEIGHT_KEYS = (
    *("layers", "hidden_size", "heads", "vocab_size", "dense_layers"),
    *("qk_norm", "qkv_bias", "norm_eps", "tie_embeddings", "post_norm"),
)
# What these settings were in the first release, whose checkpoints and imports do not record them.
UNRECORDED = {"model.rope_fraction": 1, "model.rope_scaling": None}
UNRECORDED |= {"moe.linear_bias": False, "moe.latent_size": None, "moe.latent_norm": False}
_MOE_WEIGHT_KEYS = (
    *("num_experts", "top_k", "expert_width", "shared_width", "shared_gate", "activation"),
    *("score", "normalize", "num_groups", "group_top_k", "group_score_k"),
    *("linear_bias", "latent_size", "latent_norm", "latent_norm_eps"),
)


@dataclass(frozen=True)
class Model(Options):
    """A decoder with RMSNorm and rotary positions.

    Attributes:
        layers: The number of layers, at most 1024.
        hidden_size: The model's width.
        heads: Query heads.
        kv_heads: Key and value heads. By default as many as `heads`.
        head_dim: One head's width, which must be even. By default `hidden_size / heads`.
        sequence_length: Tokens in a sequence, at most 2²⁴. A rank's tokens in a microbatch, times `moe.top_k`, must be
            below 2³¹.
        max_positions: The longest sequence that the model is meant for, by default `sequence_length`. Only an export
            uses it.
        sliding_window: How many tokens each token attends to, itself included. On the `torch` backend, a longer
            sequence takes a full mask.
        vocab_size: Tokens in the softmax, at least the tokenizer's. By default the embedding's rows, which are always
            padded to a multiple of 128.
        dense_layers: How many of the first layers have a dense MLP. As many as `layers` make a dense baseline.
        dense_width: The dense MLPs' width. By default the MoE layers' active width, so that a baseline does the same
            work for a token.
        qk_norm: `true` puts an RMSNorm on each head's queries and keys. `across_heads` puts one on all heads together,
            as in OLMoE.
        qkv_bias: Give the query, key and value projections a bias.
        norm_eps: The epsilon of each RMSNorm.
        rope_base: The base of the rotary frequencies.
        rope_fraction: The part of each head that rotates.
        rope_scaling: Stretches rotary positions for a longer context.
        latent_attention: DeepSeek's multi-head latent attention. It replaces `kv_heads`, `head_dim`, `qk_norm`,
            `qkv_bias` and `rope_fraction`, and scales by `yarn` only.
        post_norm: Normalise the outputs of attention and of the MLP instead of their inputs, as Olmo 2 does. This
            always takes the `torch` backend.
        tie_embeddings: Use the embedding as the output layer too.
        init_std: The standard deviation of new weights. Projections into the residual stream get this over √(2·layers).
        dropout: The dropout probability.
        recompute: What backward computes again, to save memory: the MoE layers (`moe`), also attention's core
            (`selective`), or everything (`full`).
        backend: Who runs attention, norms and dense MLPs. `auto` is `transformer_engine` on a GPU that has it, and
            otherwise `torch`.
    """

    layers: int = 4
    hidden_size: int = 128
    heads: int = 4
    kv_heads: int | None = None
    head_dim: int | None = None
    sequence_length: int = 128
    max_positions: int | None = None
    sliding_window: int | None = None
    vocab_size: int | None = None
    dense_layers: int = 0
    dense_width: int | None = None
    qk_norm: bool | Literal["across_heads"] = False
    qkv_bias: bool = False
    norm_eps: float = 1e-5
    rope_base: float = 10000
    rope_fraction: float = 1
    rope_scaling: RopeScaling | None = None
    latent_attention: LatentAttention | None = None
    post_norm: bool = False
    tie_embeddings: bool = False
    init_std: float = 0.02
    dropout: float = 0.0
    recompute: Literal["none", "moe", "selective", "full"] = "none"
    backend: Literal["auto", "torch", "transformer_engine"] = "auto"

    def check(self) -> None:
        self.require_range("layers", 1, MAX_LAYERS)
        for name in ("sequence_length", "max_positions", "sliding_window"):
            self.require_range(name, 1, 2**24)
        for name in ("hidden_size", "heads", "kv_heads", "head_dim", "dense_width"):
            self.require_range(name, 1, MAX_WIDTH)
        self.require_range("vocab_size", 2, MAX_VOCAB_SIZE)
        even_heads = bool(self.head_dim or self.latent_attention) or self.hidden_size % (2 * self.heads) == 0
        self.require("heads", even_heads, f"must cut model.hidden_size={self.hidden_size} into heads of even size.")
        self._check_attention()
        self.require("kv_heads", self.heads % (self.kv_heads or 1) == 0, f"must divide model.heads={self.heads}.")
        self.require_range("dense_layers", 0, self.layers)
        self.require_range("rope_base", 2)
        for name in ("init_std", "norm_eps"):
            self.require(name, getattr(self, name) > 0, "must be above 0.")
        self.require("dropout", 0 <= self.dropout < 1, "must be at least 0 and below 1.")

    def _check_attention(self) -> None:
        if self.latent_attention is None:
            self.require("head_dim", self.head_size % 2 == 0, "must be even, for rotary positions.")
            rotated = int(self.head_size * self.rope_fraction)
            fits = 0 < rotated <= self.head_size and self.rope_fraction <= 1 and rotated % 2 == 0
            self.require("rope_fraction", fits, f"must take an even number of a head's {self.head_size} dimensions.")
            return
        for name in ("kv_heads", "head_dim", "qk_norm", "qkv_bias", "rope_fraction"):
            unset = getattr(self, name) == getattr(Model, name)
            self.require(name, unset, "does not apply to model.latent_attention; remove it.")
        scaling = self.rope_scaling
        fits = scaling is None or (scaling.type == "yarn" and scaling.truncate)
        self.require("rope_scaling", fits, "must have type=yarn and truncate=true with model.latent_attention.")

    @property
    def head_size(self) -> int:
        """Of a query or a key."""
        if latent := self.latent_attention:
            return latent.qk_nope_head_dim + latent.qk_rope_head_dim
        return self.head_dim or self.hidden_size // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return (self.kv_heads or self.heads) * self.head_size


@dataclass(frozen=True)
class Train(Options):
    """The optimizer, its schedule, validation and checkpoints.

    Attributes:
        steps: Optimizer steps in the whole run.
        global_batch: Sequences in a step, over all ranks.
        micro_batch: Sequences in one forward of one data replica.
        seed: Decides the initial weights and the order of the data.
        precision: The weights' type. Master weights and gradients are always fp32.
        lr: AdamW's peak learning rate.
        warmup_fraction: The share of `steps` in which the rate rises. Changing `steps` therefore changes the schedule.
        decay: How the rate falls. Under `wsd` (warm-up, stable, decay) it stays at its peak, and falls linearly at the
            end.
        decay_fraction: Under `wsd`, the last share of the steps, over which the rate falls. By default 0.2.
        final_lr_fraction: The last rate, as a share of `lr`.
        betas: AdamW's betas.
        weight_decay: AdamW's weight decay.
        clip_grad: The largest gradient norm; 0 turns clipping off. `grad_norm` is logged before clipping.
        validate_every: Steps between validations. The last step is always validated.
        validation_batches: Global batches in a validation; 0 turns validation off.
        checkpoint_every: Steps between checkpoints. The last step is always saved, and so is the one that a SIGTERM
            ends.
        keep_checkpoints: How many of the newest checkpoints stay; 0 keeps all.
        init_from: A checkpoint, a run folder or an import to take the weights from. Any Megatron distributed checkpoint
            of the same model and backend serves.
        resume_from: A checkpoint or a run folder to branch from, with its optimizer and step.
        tune: On a GPU, tune the kernels before the first step if no stored table fits.
    """

    steps: int = 1000
    global_batch: int = 16
    micro_batch: int = 4
    seed: int = 0
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    lr: float = 1e-3
    warmup_fraction: float = 0.05
    decay: Literal["cosine", "linear", "constant", "inverse-square-root", "wsd"] = "cosine"
    decay_fraction: float | None = None
    final_lr_fraction: float = 0.1
    betas: tuple[float, float] = (0.9, 0.95)
    weight_decay: float = 0.1
    clip_grad: float = 1.0
    validate_every: int = 0
    validation_batches: int = 8
    checkpoint_every: int = 0
    keep_checkpoints: int = 3
    init_from: str | None = None
    resume_from: str | None = None
    tune: bool = True

    def check(self) -> None:
        for name in ("steps", "global_batch", "micro_batch"):
            self.require_range(name, 1, 2**31)
        self.require_range("seed", 0, 2**32 - 1)
        self.require("lr", self.lr > 0, "must be above 0.")
        for name in ("warmup_fraction", "decay_fraction", "final_lr_fraction"):
            self.require_range(name, 0, 1)
        self.require("decay_fraction", self.decay == "wsd" or self.decay_fraction is None, "needs train.decay=wsd.")
        if self.decay == "wsd" and self.warmup_fraction + self._decay_share > 1:
            fix = f"and a decay over {self._decay_share:g} of the steps overlap; lower it or train.decay_fraction."
            self.require("warmup_fraction", False, fix)
        self.require("betas", all(0 <= beta < 1 for beta in self.betas), "must each be at least 0 and below 1.")
        for name in ("weight_decay", "clip_grad", "validate_every", "validation_batches", "checkpoint_every"):
            self.require_range(name, 0)
        self.require_range("keep_checkpoints", 0)
        self.require(
            "init_from", not (self.init_from and self.resume_from), "and train.resume_from are both set; keep one."
        )

    @property
    def _decay_share(self) -> float:
        return 0.2 if self.decay_fraction is None else self.decay_fraction

    @property
    def wsd_decay_steps(self) -> int | None:
        """The last steps, over which the warm-up, stable, decay schedule falls."""
        return round(self._decay_share * self.steps) if self.decay == "wsd" else None


@dataclass(frozen=True)
class Parallel(Options):
    """Ranks that the other kinds of parallelism leave over become data replicas.

    Attributes:
        devices: Ranks on each node. By default the launcher's, or 1.
        nodes: Nodes. By default the launcher's, or 1.
        accelerator: `auto` takes GPUs if there are any.
        expert: Ranks over which the experts are spread.
        tensor: Tensor-parallel ranks, always with sequence parallelism.
        expert_tensor: Ranks over which each expert's width is spread.
        pipeline: Pipeline stages.
        virtual_pipeline: Interleaved model chunks on each stage.
        context: Context-parallel ranks. More than 1 needs a GPU and Transformer Engine.
        distributed_optimizer: Shard the optimizer's state over the data replicas.
        overlap_grad_reduce: Reduce gradients during backward.
        overlap_param_gather: Gather parameters during forward. It needs `overlap_grad_reduce` and
            `distributed_optimizer`.
    """

    devices: int | None = None
    nodes: int | None = None
    accelerator: Literal["auto", "cpu", "gpu"] = "auto"
    expert: int = 1
    tensor: int = 1
    expert_tensor: int = 1
    pipeline: int = 1
    virtual_pipeline: int = 1
    context: int = 1
    distributed_optimizer: bool = False
    overlap_grad_reduce: bool = False
    overlap_param_gather: bool = False

    def check(self) -> None:
        self.require_range("devices", 1, 256)
        for name in ("nodes", "expert", "tensor", "expert_tensor", "pipeline", "virtual_pipeline", "context"):
            self.require_range(name, 1, 2**16)
        self.require(
            "virtual_pipeline", self.virtual_pipeline == 1 or self.pipeline > 1, "needs parallel.pipeline above 1."
        )
        self.require(
            "overlap_param_gather",
            not self.overlap_param_gather or (self.distributed_optimizer and self.overlap_grad_reduce),
            "needs parallel.distributed_optimizer and parallel.overlap_grad_reduce; set both to true.",
        )
        for name, launched in zip(("devices", "nodes"), _launched(), strict=True):
            agrees = launched is None or getattr(self, name) in (None, launched)
            self.require(name, agrees, f"differs from the launcher's {launched}; set it to that, or to null.")

    @property
    def launched(self) -> bool:
        return _launched()[0] is not None

    @property
    def ranks_per_node(self) -> int:
        return _launched()[0] or self.devices or 1

    @property
    def node_count(self) -> int:
        return _launched()[1] or self.nodes or 1

    @property
    def replicas(self) -> int:
        return self.ranks_per_node * self.node_count // (self.tensor * self.context * self.pipeline)


def _launched() -> tuple[int, int] | tuple[None, None]:
    """Ranks on a node and nodes, if torchrun or srun started this process."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        return per_node, int(os.environ["WORLD_SIZE"]) // per_node
    if "SLURM_STEP_NUM_TASKS" in os.environ and int(os.environ["SLURM_STEP_NUM_TASKS"]) > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        return int(os.environ["SLURM_STEP_NUM_TASKS"]) // nodes, nodes
    return None, None


@dataclass(frozen=True)
class LoggerChoice(Options):
    """A Lightning logger.

    Attributes:
        name: The logger's class name.
        args: Its keyword arguments.
    """

    name: str
    args: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Log(Options):
    """Where the metrics go.

    Attributes:
        every: Steps between entries for the loggers. `metrics.jsonl` gets every step.
        tensorboard: Write to `tensorboard/` in the run's folder.
        loggers: More Lightning loggers, as in `[{name: WandbLogger, args: {project: moe}}]`.
        progress: Show the run's progress in the terminal.
    """

    every: int = 10
    tensorboard: bool = True
    loggers: tuple[LoggerChoice, ...] = ()
    progress: bool = True

    def check(self) -> None:
        self.require_range("every", 1)


@dataclass(frozen=True)
class Monitor(Monitoring):
    """The routing monitor, and what an alarm does besides warning.

    Attributes:
        enabled: Record the routing, for the loggers and in `routing/`.
        checkpoint: At an alarm, save `routing/alarm-step-N.ckpt` for `train.resume_from`. It is never pruned.
        stop: At an alarm, save the step and exit with status 0. The same command goes on from there.
    """

    enabled: bool = True
    checkpoint: bool = False
    stop: bool = False

    def check(self) -> None:
        super().check()
        for name in ("checkpoint", "stop"):
            self.require(name, self.enabled or not getattr(self, name), "needs the alarm; set monitor.enabled=true.")


@dataclass(frozen=True)
class Recipe(Options):
    """A whole run.

    Attributes:
        run_dir: The run's folder, which all nodes must see. By default `runs/NAME`, plus a hash of any overrides (in
            whatever order) and of the file's path, unless that is `./NAME.yaml`.
        version: The recipe format.
    """

    run_dir: str
    moe: MoEConfig
    model: Model = field(default_factory=Model)
    data: DataConfig = field(default_factory=DataConfig)
    train: Train = field(default_factory=Train)
    parallel: Parallel = field(default_factory=Parallel)
    log: Log = field(default_factory=Log)
    monitor: Monitor = field(default_factory=Monitor)
    version: int = RECIPE_VERSION

    def check(self) -> None:
        self.require(
            "version", self.version == RECIPE_VERSION, f"is not {RECIPE_VERSION}; upgrade moe-plugin to read it."
        )
        self.require("run_dir", bool(self.run_dir.strip()) and "\0" not in self.run_dir, "must name a folder.")
        if self.moe.hidden_size != self.model.hidden_size:
            raise ConfigError(f"moe.hidden_size={self.moe.hidden_size} follows model.hidden_size; set that instead.")
        if self.moe.hash_vocab_size:
            fix = "needs token ids, which Megatron's GPTModel does not hand to its layers; leave it out."
            raise ConfigError(fix, "moe.hash_vocab_size", self.moe.hash_vocab_size)
        if self.moe.linear_bias and (self.moe.shared_width or self.parallel.expert_tensor > 1):
            fix = "needs moe.shared_width=0 and parallel.expert_tensor=1 in Megatron; set those, or leave it out."
            raise ConfigError(fix, "moe.linear_bias", True)
        self._check_layout()
        if self.tokens_per_rank * self.moe.top_k > MAX_ROUTES:
            raise ConfigError(
                f"train.micro_batch={self.train.micro_batch} gives a rank {self.tokens_per_rank} tokens, which at "
                f"moe.top_k={self.moe.top_k} is over the limit of {MAX_ROUTES} routes; lower it."
            )
        if (limit := self.moe.capacity.max_tokens) is not None and limit < self.tokens_per_rank:
            raise ConfigError(
                f"moe.capacity.max_tokens={limit} is below a rank's {self.tokens_per_rank} tokens in a microbatch; "
                "raise it, or set it to null."
            )

    def _check_layout(self) -> None:
        model, moe, train, p = self.model, self.moe, self.train, self.parallel
        ranks, chunks = p.ranks_per_node * p.node_count, 2 * p.context if p.context > 1 else 1
        ranks_key = "parallel.devices" if p.node_count == 1 else "parallel.devices × parallel.nodes"

        def over(*kinds: str) -> dict[str, int]:
            return {f"parallel.{kind}": getattr(p, kind) for kind in kinds}

        _require_multiple("moe.num_experts", moe.num_experts, over("expert"))
        _require_multiple("moe.expert_width", moe.expert_width, over("expert_tensor"))
        _require_multiple("moe.shared_width", moe.shared_width, over("tensor"))
        _require_multiple("model.dense_width", self.dense_width if model.dense_layers else 0, over("tensor"))
        _require_multiple("model.heads", model.heads, over("tensor"))
        _require_multiple("model.kv_heads", model.kv_heads or 0, over("tensor"))
        if latent := model.latent_attention:
            _require_multiple("model.latent_attention.q_lora_rank", latent.q_lora_rank or 0, over("tensor"))
            _require_multiple(
                "model.latent_attention.kv_lora_rank + qk_rope_head_dim", latent.kv_down_width, over("tensor")
            )
        _require_multiple("model.layers", model.layers, over("pipeline", "virtual_pipeline"))
        _require_multiple("model.sequence_length", model.sequence_length, over("tensor") | {"context chunks": chunks})
        _require_multiple(ranks_key, ranks, over("tensor", "context", "pipeline"))
        _require_multiple(ranks_key, ranks, over("expert", "expert_tensor", "pipeline"))
        # Megatron's interleaved schedule takes microbatches in rounds of one for each stage.
        rounds = p.pipeline if p.virtual_pipeline > 1 else 1
        shares = {"train.micro_batch": train.micro_batch, "data replicas": p.replicas, "parallel.pipeline": rounds}
        _require_multiple("train.global_batch", train.global_batch, shares)
        if moe.dispatcher == "local" and p.expert > 1:
            raise ConfigError(f"moe.dispatcher=local needs parallel.expert=1, not {p.expert}; set moe.dispatcher=auto.")

    def padded_vocabulary(self, size: int) -> int:
        """The embedding's rows for a tokenizer of `size` tokens. They are the same in every layout."""
        if size > (limit := self.model.vocab_size or size):
            raise ConfigError(f"data.tokenizer has {size} tokens, above model.vocab_size={limit}; use the model's own.")
        rows = -(-limit // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        if rows % self.parallel.tensor:
            raise ConfigError(f"parallel.tensor={self.parallel.tensor} must divide the padded vocabulary of {rows}.")
        return rows

    @property
    def tokens_per_rank(self) -> int:
        """In one microbatch, at the MoE layer."""
        return self.train.micro_batch * self.model.sequence_length // (self.parallel.tensor * self.parallel.context)

    @property
    def is_dense(self) -> bool:
        """Whether the model has no MoE layer, as a baseline."""
        return self.model.dense_layers == self.model.layers

    @property
    def dense_width(self) -> int:
        """By default the MoE layers' active width."""
        return self.model.dense_width or self.moe.top_k * self.moe.expert_width + self.moe.shared_width

    @property
    def weight_settings(self) -> dict[str, Any]:
        """The settings that give weights their meaning, by key. Each default that follows other keys is filled in."""
        model, moe = self.model, self.moe
        settings = {f"model.{key}": getattr(model, key) for key in _MODEL_WEIGHT_KEYS}
        settings |= {f"moe.{key}": getattr(moe, key) for key in _MOE_WEIGHT_KEYS}
        return settings | {
            "model.kv_heads": model.kv_heads or model.heads,
            "model.head_dim": model.head_size,
            "model.dense_width": self.dense_width if model.dense_layers else None,
            "model.latent_attention": model.latent_attention and asdict(model.latent_attention),
            "moe.activation": moe.activation_text,
            "moe.merge": vars(moe.scales),
        }

    @property
    def position_settings(self) -> dict[str, Any]:
        """These too change what weights compute, but a new run may change them, to learn a longer context."""
        values = asdict(self.model)
        return {f"model.{key}": values[key] for key in ("rope_base", "rope_fraction", "rope_scaling", "sliding_window")}


def _require_multiple(key: str, value: int, factors: dict[str, int]) -> None:
    product = math.prod(factors.values())
    if value % product:
        named = " × ".join(f"{name}={factor}" for name, factor in factors.items() if factor > 1)
        above = -(-value // product) * product
        raise ConfigError(f"{key}={value} must be a multiple of {named}; set it to {above}, or change the other.")
