"""Parameters and FLOPs, counted from a recipe."""

from dataclasses import dataclass

from moe_plugin_recipes.plan.job import Job


@dataclass(frozen=True)
class LayerSize:
    """One whole layer's parameters, by how ranks share them."""

    norms: int
    attention: int  # cut by tensor parallelism, as is `mlp`
    mlp: int  # the dense MLP, or the shared expert
    gates: int  # whole on each rank: the router, the shared expert's gate and the latent projections
    experts: int


@dataclass(frozen=True)
class RankParameters:
    dense: int
    experts: int


def layer_size(job: Job, layer: int) -> LayerSize:
    model, moe = job.recipe.model, job.recipe.moe
    H = model.hidden_size
    Q, KV = model.query_width, model.key_width
    norms = 2 * H + (Q + KV if model.qk_norm == "across_heads" else 2 * model.head_size * bool(model.qk_norm))
    attention, per_width = 2 * H * (Q + KV) + (Q + 2 * KV) * model.qkv_bias, H * (3 if moe.gated else 2)
    if latent := model.latent_attention:
        rank, up = latent.q_lora_rank or 0, model.heads * (latent.qk_nope_head_dim + latent.v_head_dim)
        norms += rank + latent.kv_lora_rank
        attention = (H + Q) * rank if rank else H * Q
        attention += H * latent.kv_down_width + latent.kv_lora_rank * up + model.heads * latent.v_head_dim * H
    if not job.is_moe(layer):
        return LayerSize(norms, attention, per_width * job.recipe.dense_width, 0, 0)
    L, rows = moe.row_width, moe.expert_width * (2 if moe.gated else 1)
    gates = H * (moe.num_experts + moe.shared_gate) + moe.num_experts * moe.linear_bias
    if moe.latent_size:
        gates += 2 * H * L + (H + L) * moe.linear_bias + L * moe.latent_norm
    experts = moe.num_experts * (L * (rows + moe.expert_width) + (rows + L) * moe.linear_bias)
    return LayerSize(norms, attention, per_width * moe.shared_width, gates, experts)


def parameters(job: Job) -> dict[str, int]:
    """`active` counts the embeddings whole, and K of each layer's experts."""
    model, moe = job.recipe.model, job.recipe.moe
    layers = [layer_size(job, layer) for layer in range(model.layers)]
    embeddings = job.vocabulary * model.hidden_size * (1 if model.tie_embeddings else 2)
    experts = sum(size.experts for size in layers)
    other = model.hidden_size + sum(size.norms + size.attention + size.mlp + size.gates for size in layers)
    return {
        "total": embeddings + other + experts,
        "active": embeddings + other + experts // moe.num_experts * moe.top_k,
        "routed_experts": experts,
        "embeddings": embeddings,
    }


def rank_parameters(job: Job, stage: int) -> RankParameters:
    model, parallel = job.recipe.model, job.recipe.parallel
    layers = [layer_size(job, layer) for chunk in job.chunks(stage) for layer in chunk]
    first, last = stage == 0, stage == parallel.pipeline - 1
    tables = int(first or last) if model.tie_embeddings else first + last  # Each end of a pipeline has a copy.
    cut = tables * job.vocabulary * model.hidden_size + sum(size.attention + size.mlp for size in layers)
    whole = last * model.hidden_size + sum(size.norms + size.gates for size in layers)
    experts = sum(size.experts for size in layers) // (parallel.expert * parallel.expert_tensor)
    return RankParameters(whole + cut // parallel.tensor, experts)


def flops(job: Job) -> dict[str, int]:
    """Of matrix products, with nothing dropped or recomputed. Attention counts the scores that its mask leaves."""
    model, moe, train = job.recipe.model, job.recipe.moe, job.recipe.train
    layers = [layer_size(job, layer) for layer in range(model.layers)]
    experts = 2 * sum(size.experts for size in layers) // moe.num_experts * moe.top_k
    length = model.sequence_length
    window = min(model.sliding_window or length, length)
    scores = 2 * model.layers * model.query_width * window * (2 * length - window) // length
    dense = job.vocabulary * model.hidden_size + sum(size.attention + size.mlp + size.gates for size in layers)
    forward = 2 * dense + experts + scores
    step = 3 * forward * train.global_batch * model.sequence_length
    return {
        "forward_per_token": forward,
        "routed_experts_per_token": experts,
        "attention_scores_per_token": scores,
        "training_per_token": 3 * forward,
        "step": step,
        "run": step * train.steps,
    }
