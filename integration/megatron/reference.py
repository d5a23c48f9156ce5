"""The whole GPT model and its objective on one process, in float64, from the oracle's equations."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from integration.megatron.models import EXPERTS, HEADS, HIDDEN, LENGTH, SHARED, TOP_K, VOCABULARY, WIDTH
from integration.megatron.training import LOSS_DIVISOR
from tests import oracle


@dataclass(frozen=True)
class Expected:
    token_losses: torch.Tensor  # [microbatches, replicas, sequences, LENGTH]
    gradients: dict  # by the names of `make_weights`
    layers: dict  # layer index → its requested and kept counts, and its unscaled losses


def make_weights(config, attention):
    """Whole tensors under Megatron's names, with layers numbered across all stages."""
    shapes = {"embedding.word_embeddings": (VOCABULARY, HIDDEN), "output_layer": (VOCABULARY, HIDDEN)}
    shapes["decoder.final_layernorm"] = (HIDDEN,)
    for index in range(config.num_layers):
        layer = {"pre_mlp_layernorm": (HIDDEN,)}
        if attention:
            layer["input_layernorm"] = (HIDDEN,)
            layer["self_attention.linear_qkv"] = (3 * HIDDEN, HIDDEN)
            layer["self_attention.linear_proj"] = (HIDDEN, HIDDEN)
        mlp, width = "mlp", config.ffn_hidden_size
        if config.moe_layer_freq == 1 or config.moe_layer_freq[index]:
            mlp, width = "mlp.shared_experts", SHARED
            layer["mlp.router"] = (EXPERTS, HIDDEN)
            layer["mlp.experts.w1"], layer["mlp.experts.w2"] = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
        layer[f"{mlp}.linear_fc1"], layer[f"{mlp}.linear_fc2"] = (2 * width, HIDDEN), (HIDDEN, width)
        shapes |= {f"decoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    generator = torch.Generator().manual_seed(1)
    return {name: 0.25 * torch.randn(shape, generator=generator) + (len(shape) == 1) for name, shape in shapes.items()}


def expect(weights, biases, config, options, batch):
    weights = {name: weight.double().requires_grad_() for name, weight in weights.items()}
    places, layers, objective = _places(config, batch), {}, 0
    loss_tokens = batch.loss_mask.sum().item() if config.calculate_per_token_loss else None
    x = weights["embedding.word_embeddings"][batch.tokens.flatten()]
    for index in range(config.num_layers):
        prefix = f"decoder.layers.{index}."
        own = {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}
        if "input_layernorm" in own:
            x = x + _attention(_norm(x, own["input_layernorm"]), own)
        h = _norm(x, own["pre_mlp_layernorm"])
        if "mlp.router" not in own:
            x = x + oracle.mlp(h, own["mlp.linear_fc1"], own["mlp.linear_fc2"])
            continue
        logits = h @ own["mlp.router"].T
        routes = oracle.select(logits, TOP_K, options.score, biases[index])
        keep = _keep(routes.experts, places, config, options.capacity, batch)
        routed, gain = oracle.merge_scales(options.merge, TOP_K, WIDTH, SHARED)
        x = x + oracle.routed(h, routes.experts, routed * routes.probs, *_pair(own, "mlp.experts.w"), keep)
        x = x + gain * oracle.shared(h, *_pair(own, "mlp.shared_experts.linear_fc"))
        losses = {}
        for loss in options.balance.losses:
            losses[loss.scope] = oracle.balance_objective(
                loss.scope, routes.scores, routes.experts, places, loss_tokens
            )
            objective = objective + loss.coeff * losses[loss.scope]
        if options.z_loss_coeff:
            losses["z"] = oracle.z_objective(logits, places, loss_tokens)
            objective = objective + options.z_loss_coeff * losses["z"]
        counts = (oracle.counts(routes.experts, EXPERTS, mask) for mask in (places.valid, keep))
        layers[index] = (*counts, losses)
    logits = _norm(x, weights["decoder.final_layernorm"]) @ weights["output_layer"].T
    token_losses = F.cross_entropy(logits, batch.labels.flatten(), reduction="none").view_as(batch.tokens)
    token_losses = token_losses * batch.loss_mask
    objective = objective + token_losses.sum() / (loss_tokens or LOSS_DIVISOR * batch.tokens.shape[:2].numel())
    gradients = torch.autograd.grad(objective, list(weights.values()))
    return Expected(token_losses, dict(zip(weights, gradients, strict=True)), layers)


def _pair(weights, stem):
    return weights[stem + "1"], weights[stem + "2"]


def _norm(x, weight):
    return x * (x.square().mean(-1, True) + 1e-5).rsqrt() * weight


def _attention(x, weights):
    qkv = (x @ weights["self_attention.linear_qkv"].T).view(-1, LENGTH, HEADS, 3, HIDDEN // HEADS)
    heads = F.scaled_dot_product_attention(*qkv.permute(3, 0, 2, 1, 4), is_causal=True)
    return heads.transpose(1, 2).reshape(-1, HIDDEN) @ weights["self_attention.linear_proj"].T


def _shard_positions(config, batch):
    """Each token shard's positions in a sequence, tensor rank fastest."""
    contexts = [batch.places(rank, config.context_parallel_size) for rank in range(config.context_parallel_size)]
    return [run for positions in contexts for run in positions.chunk(config.tensor_model_parallel_size)]


def _places(config, batch):
    microbatch, replica, document, position = torch.meshgrid(*map(torch.arange, batch.tokens.shape), indexing="ij")
    shard = torch.empty(LENGTH, dtype=torch.int64)
    for index, positions in enumerate(_shard_positions(config, batch)):
        shard[positions] = index
    if batch.bounds:
        document = sum(position >= bound for bound in batch.bounds[1:])
    valid = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.padding is None else ~batch.padding
    return oracle.Places(*(field.flatten() for field in (replica, shard[position], microbatch, document, valid)))


def _keep(experts, places, config, capacity, batch):
    """The kept routes [T,K]. Adjacent ranks pool into a source, and adjacent sources form an expert group."""
    keep = places.valid[:, None].repeat(1, TOP_K)
    if capacity.policy == "dropless" or capacity.overflow == "lend":
        return keep
    pooled, sources = config.expert_tensor_parallel_size, config.expert_model_parallel_size
    if capacity.policy == "rank":
        budget = oracle.rank_budget(capacity.factor, capacity.max_tokens * pooled, TOP_K)
    else:
        budget = oracle.expert_budget(capacity.factor, capacity.max_tokens * pooled, TOP_K, EXPERTS // sources)
    for microbatch in torch.arange(len(experts)).view_as(batch.tokens):
        ranks = itertools.product(microbatch, _shard_positions(config, batch))
        rows = torch.cat([replica[:, positions].T.flatten() for replica, positions in ranks])
        for group in rows.view(-1, sources, pooled * capacity.max_tokens):
            masks = oracle.keep_masks(list(experts[group]), places.valid[group], EXPERTS, capacity.policy, budget)
            keep[group] = torch.stack(masks)
    return keep
