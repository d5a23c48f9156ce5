"""Feeds the tracker from which Megatron's own trainer logs the auxiliary losses."""

from typing import Any

from megatron.core.transformer import TransformerConfig

from moe_plugin.balancing.report import LayerReport
from moe_plugin.megatron.adoption.translate import SCOPES
from moe_plugin.megatron.compat.versions import TRACKER_COUNTS_MTP, track_loss

_NAMES = {
    "aux_loss": "load_balancing_loss",
    "seq_aux_loss": "seq_load_balancing_loss",
    "global_aux_loss": "global_load_balancing_loss",
}


def track(config: TransformerConfig, router: Any, report: LayerReport, microbatches: int) -> None:
    """Add one layer's step. The trainer divides by the number of microbatches, and sums over pipeline stages.

    A stage without MoE layers joins that sum with zeros, under the names that `config` implies. So no other name may
    appear, nor another length, nor a group to reduce over; a report is the same on all of a stage's ranks anyway.
    """
    layer, layers, depths = router.layer_number, config.num_layers, config.mtp_num_layers or 0
    if layer is None:
        return
    if router.is_mtp_layer:
        layer = layers + min(getattr(router, "mtp_layer_number", None) or layer, depths)
    if TRACKER_COUNTS_MTP or config.pipeline_model_parallel_size == 1:
        layers += depths
    for name, term in _terms(config, report).items():
        track_loss(name, report.losses[term] * microbatches, min(layer, layers), layers)


def _terms(config: TransformerConfig, report: LayerReport) -> dict[str, str]:
    """The trainer's name → our term. A name whose scope is off shows a loss that would otherwise go unlogged."""
    kinds = config.moe_router_load_balancing_type
    scopes = {_NAMES[kind]: SCOPES[kind] for kind in ([kinds] if isinstance(kinds, str) else kinds) if kind in _NAMES}
    unnamed = (term for term in report.losses if term not in (*scopes.values(), "z"))
    terms = {name: scope if scope in report.losses else next(unnamed, "") for name, scope in scopes.items()}
    if config.moe_z_loss_coeff is not None:
        terms["z_loss"] = "z"
    return {name: term for name, term in terms.items() if term in report.losses}
