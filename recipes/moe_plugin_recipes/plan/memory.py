"""A rank's memory: its state exactly, and its activations from the tensors that each block saves for backward."""

from dataclasses import dataclass

from moe_plugin_recipes.plan.dispatch import Dispatch, Load
from moe_plugin_recipes.plan.job import Job
from moe_plugin_recipes.plan.sizes import rank_parameters

_ROUTE_BYTES = 48  # A route's ids, places and weights.


@dataclass(frozen=True)
class _Block:
    held: int  # from forward to backward
    extra: int = 0  # the most that it needs beyond that, for a moment


def rank_memory(job: Job, dispatch: Dispatch, name: str, stage: int, collapsed: bool = False) -> dict[str, int]:
    """Bytes at the peak of a step, on a rank of pipeline `stage` that runs the dispatcher `name`."""
    parallel, b = job.recipe.parallel, job.element_bytes
    own = rank_parameters(job, stage)
    dense_shards = expert_shards = 1
    if parallel.distributed_optimizer:
        dense_shards = parallel.replicas * parallel.context
        expert_shards = job.ranks // (parallel.expert * parallel.expert_tensor * parallel.pipeline)
    per_parameter = 8 if b == 4 else 12  # Adam's two moments, and master weights.
    blocks = _Blocks(job, dispatch.load(name, collapsed), name)
    activations, workspace = _schedule_peak(job, stage, [blocks.chunk(layers) for layers in job.chunks(stage)])
    parts = {
        "weights": b * (own.dense + own.experts),
        "gradients": 4 * (own.dense + own.experts),
        "optimizer": per_parameter * (-(-own.dense // dense_shards) + -(-own.experts // expert_shards)),
        "activations": activations,
        "workspace": workspace,
        "peer_memory": dispatch.peer_memory(name) * job.is_moe(job.chunks(stage)[-1][-1]),
        "spare_slots": dispatch.spare_slots() * job.is_moe(job.chunks(stage)[-1][-1]),
    }
    # A checkpoint passes through the host, where a rank holds at most its own weights and optimizer state.
    return parts | {"total": sum(parts.values()), "host_save": parts["weights"] + parts["optimizer"]}


def _schedule_peak(job: Job, stage: int, chunks: list[_Block]) -> tuple[int, int]:
    """Held and extra bytes at the fullest moment of Megatron's one-forward-one-backward schedule."""
    stages, count = job.recipe.parallel.pipeline, len(chunks)
    ahead = stages - stage - 1 if count == 1 else 2 * (stages - stage - 1) + (count - 1) * stages
    passes = min(job.microbatches * count, ahead + 2 * stages * count)  # After that it repeats.
    held, peak = 0, (0, 0)
    for turn in range(passes + ahead):
        if turn < passes:
            held += chunks[turn // stages % count].held
        if turn >= ahead:
            done = chunks[-1 - (turn - ahead) // stages % count]
            peak = max(peak, (held, done.extra), key=sum)
            held -= done.held
    return peak


class _Blocks:
    """One microbatch. Sequence and tensor parallelism cut every tensor here alike, so T is a rank's own tokens."""

    def __init__(self, job: Job, load: Load, dispatcher: str) -> None:
        self.job, self.load, self.dispatcher = job, load, dispatcher
        self.model, self.moe = job.recipe.model, job.recipe.moe
        self.T, self.H, self.b = job.recipe.tokens_per_rank, self.model.hidden_size, job.element_bytes
        self.rows = self.b * self.T * self.H

    def chunk(self, layers: range) -> _Block:
        blocks = [block for layer in layers for block in self._layer(layer)]
        if layers[-1] == self.model.layers - 1:
            blocks.append(self._head())
        # Backward releases each block before it enters the one below.
        held = peak = 0
        for block in blocks:
            held += block.held
            peak = max(peak, held + block.extra)
        if layers[-1] < self.model.layers - 1:  # The schedule keeps the output that it sent, and then its gradient.
            held, peak = held + self.rows, peak + 2 * self.rows
        if layers[0] == 0:
            table = self.job.vocabulary * self.H // self.job.recipe.parallel.tensor
            peak = max(peak, self.b * table + self.rows)  # The embedding's dense gradient.
        return _Block(held, peak - held)

    def _layer(self, layer: int) -> list[_Block]:
        mlp = self._moe() if self.job.is_moe(layer) else self._mlp(self.job.recipe.dense_width)
        if self.job.is_moe(layer) and self.model.recompute in ("moe", "selective"):
            mlp = _Block(0, mlp.held + mlp.extra + self.rows)
        masks = 2 * self.T * self.H * (1 if self.job.on_gpu else self.b) if self.model.dropout else 0
        attention, inputs = self._attention(), 2 * (self._norm(self.H) + self.rows) + masks
        if self.model.recompute == "full":
            return [_Block(self.rows, inputs + attention.held + mlp.held + mlp.extra + self.rows)]
        return [_Block(inputs + attention.held, attention.extra), mlp]

    def _norm(self, width: int) -> int:
        """A GPU's fused norm saves its input; a CPU's saves that and the normalised values, in fp32."""
        return self.T * width * (self.b if self.job.on_gpu else 8)

    def _attention(self) -> _Block:
        H, keys = self.model.query_width, self.model.key_width
        # The whole projection, of which the values are a view; the rotated queries and keys; the output in two layouts.
        held = self.b * self.T * ((H + 2 * keys) + (H + keys) + 2 * H)
        held += self._norm(H + keys) if self.model.qk_norm else 0
        return _Block(held, 2 * self.b * self.T * (H + 2 * keys))

    def _mlp(self, width: int) -> _Block:
        fused = self.job.on_gpu and self.moe.activation == "swiglu"
        tensors = (3 if fused else 4) if self.moe.gated else 2
        weight = self.b * self.H * width * (2 if self.moe.gated else 1) // self.job.recipe.parallel.tensor
        return _Block(self.b * self.T * width * tensors, self.b * self.T * width * 2 + weight + self.rows)

    def _moe(self) -> _Block:
        moe, parallel, b, H = self.moe, self.job.recipe.parallel, self.b, self.moe.row_width
        S, R, F = self.load.received, self.load.sorted, moe.expert_width // parallel.expert_tensor
        router = self.T * (4 * moe.num_experts + _ROUTE_BYTES * moe.top_k)  # with the logits
        shared = self._mlp(moe.shared_width).held + self.rows * moe.shared_gate
        if moe.latent_size:  # The narrow tokens, and their sum before and after the norm.
            shared += 2 * b * self.T * H + self._norm(H) * moe.latent_norm
        received = 0 if self.dispatcher == "local" and parallel.expert_tensor == 1 else b * S * H
        if moe.experts in ("auto", "triton", "grouped_mm", "torch"):
            halves = 2 if moe.gated else 1
            experts = halves * b * R * F
            triton = moe.experts == "triton" or (moe.experts == "auto" and self.job.on_gpu)
            # The torch twins make fp32 intermediates for a band of rows, where the kernels keep them in registers.
            twins = 0 if triton else min(R, max(R // 8, 128)) * F * (16 if b == 4 else 28)
            # Before and after backward lets go of the pre-activations.
            extra = max(b * (S * H + R * H + (halves + 1) * R * F) + twins, b * (2 * S * H + R * H))
        else:  # Ordinary autograd keeps the sorted rows and each intermediate, and returns whole weight gradients.
            experts = b * R * (H + F * (5 if moe.gated else 3))
            weights = 2 * b * moe.num_experts // parallel.expert * F * H * (2 if moe.gated else 1)
            extra = b * (S * H + R * H + 2 * R * F) + weights
        return _Block(router + shared + received + experts, extra + b * self.load.sent * H + self.rows)

    def _head(self) -> _Block:
        """The final norm, and the softmax in fp32. Logits of 16 bits live beside it for a moment."""
        logits = self.T * self.job.vocabulary
        table = self.b * self.job.vocabulary * self.H // self.job.recipe.parallel.tensor
        extra = max(2 * logits, table - 2 * logits) if self.b == 2 else table
        return _Block(self._norm(self.H) + self.rows + 4 * logits, extra + self.rows)
