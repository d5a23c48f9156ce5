"""A recipe's MoE options as the settings of Megatron's own layer. Nothing here imports PyTorch."""

from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.recipe import Recipe

# On one rank, the local, microbatch and synchronized scopes are one.
_LOSSES = dict.fromkeys(("local", "microbatch", "synchronized"), "aux_loss")
_LOSSES |= {"instance": "seq_aux_loss", "online_global": "global_aux_loss"}


def stock_settings(recipe: Recipe) -> dict[str, Any]:
    """A recipe that the stock layer could not follow is refused, since the two would not be doing the same work."""
    moe, parallel, balance = recipe.moe, recipe.parallel, recipe.moe.balance
    sigmoid, grouped, rate = moe.score == "sigmoid", moe.num_groups > 1, moe.bias.rate if moe.bias.moves else 0.0
    ranks = parallel.ranks_per_node * parallel.node_count
    for key, fix, differs in (
        ("parallel.devices", "1, and the other parallel keys to their defaults", ranks > 1),
        ("train.precision", "bf16", recipe.train.precision == "fp16"),
        ("moe.score", "softmax", moe.score not in ("softmax", "topk_softmax", "sigmoid")),
        ("moe.bias.controller", "sign", moe.bias.moves and moe.bias.controller != "sign"),
        ("moe.latent_size", "null", moe.latent_size is not None),
        ("moe.linear_bias", "false", moe.linear_bias),
        ("moe.balance.loss", "switch", balance.loss != "switch"),
        ("moe.merge", "olmo", bool(moe.shared_width) and moe.scales.shared != 1),
        ("moe.normalize", "true", sigmoid and moe.normalize != (moe.top_k > 1)),
        ("moe.capacity.policy", "dropless", moe.capacity.policy != "dropless"),
        ("moe.balance.scope", "local", balance.scope not in _LOSSES),
        ("moe.balance.extra", "[]", bool(balance.extra)),
        ("moe.balance.coeff", "one number", isinstance(balance.coeff, tuple)),
        ("moe.z_loss_coeff", "one number", isinstance(moe.z_loss_coeff, tuple)),
        ("moe.bias.rate", "0", bool(rate) and (isinstance(rate, tuple) or not sigmoid)),
    ):
        if differs:
            raise ConfigError(f"--step runs Megatron's layer on one rank, which cannot follow {key}; set it to {fix}.")
    return {
        "moe_router_score_function": "sigmoid" if sigmoid else "softmax",
        "moe_router_pre_softmax": not (sigmoid or moe.normalize),
        "moe_router_topk_scaling_factor": float(moe.scales.routed),
        "moe_router_num_groups": moe.num_groups if grouped else None,
        "moe_router_group_topk": moe.group_top_k if grouped else None,
        "moe_router_load_balancing_type": _LOSSES[balance.scope],
        "moe_aux_loss_coeff": balance.coeff,
        "moe_z_loss_coeff": moe.z_loss_coeff or None,
        "moe_router_enable_expert_bias": bool(rate),
        "moe_router_bias_update_rate": rate,
    }
