"""Runs one step of a real GPTModel on this rank, and compares all of it with the float64 reference."""

import re

import torch
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from integration.megatron import reference
from integration.megatron.models import EXPERTS, HIDDEN, LENGTH, SHARED, TOP_K, WIDTH, gpt, megatron_config
from integration.megatron.training import distributed, run_schedule
from moe_plugin import MoEConfig
from moe_plugin.megatron import with_prepass
from moe_plugin.megatron.compat.versions import BLOCK_RECOMPUTE_KEEPS_PADDING
from tests import oracle
from tests.compare import assert_close

RECOMPUTE = {
    "none": {},
    "uniform": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "block": {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1},
    "moe": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "parts": {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp", "shared_experts"]},
}
# With these, Megatron's router computes what `plugin_config(score="sigmoid")` describes.
STOCK_SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_topk_scaling_factor": float(TOP_K)}


def recompute_for(turn, padded):
    kind = list(RECOMPUTE)[turn % len(RECOMPUTE)]
    return "uniform" if kind == "block" and padded and not BLOCK_RECOMPUTE_KEEPS_PADDING else kind


def plugin_config(**changes):
    return MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K, SHARED, **changes)


def balanced(*scopes):
    """Coefficients that differ, and are large enough to dominate the router's gradient."""
    main, *extra = ({"scope": scope, "coeff": 0.5 + 0.3 * index} for index, scope in enumerate(scopes))
    return main | {"extra": extra}


def capacity(policy, padded=False):
    """A limit that drops some routes."""
    tokens = 2 * LENGTH // parallel_state.get_tensor_and_context_parallel_world_size()
    return {} if policy == "dropless" else {"policy": policy, "factor": 0.2 if padded else 0.7, "max_tokens": tokens}


class Trial:
    """Our model with the reference's weights and a selection bias, wrapped in Megatron's DDP."""

    def __init__(self, options, attention=True, overlap=False, loss_scale=1.0, router="auto", **settings):
        self.config, self.options, self.loss_scale = megatron_config(**settings), options, loss_scale
        if loss_scale != 1:
            self.config.grad_scale_func = lambda loss: loss * loss_scale
        attention = attention and self.config.context_parallel_size == 1
        self.chunks = gpt(self.config, options, attention, router)
        self.weights = reference.make_weights(self.config, attention)
        self.biases = 0.05 * torch.randn(self.config.num_layers, EXPERTS, generator=torch.Generator().manual_seed(2))
        layers = [layer for chunk in self.chunks for layer in chunk.decoder.layers]
        self.routers = {layer.layer_number - 1: layer.mlp.router for layer in layers if layer.is_moe_layer}
        with torch.no_grad():
            for _, parameter, part in self.parameters():
                parameter.copy_(part(self.weights))
            for index, router in self.routers.items():
                router.balancer.bias.copy_(self.biases[index])
        self.model = distributed(self.chunks, overlap)

    def parameters(self):
        """Each parameter's whole name, itself, and a function that cuts its part out of the whole model's tensors."""
        for chunk in self.chunks:
            numbers = [layer.layer_number - 1 for layer in chunk.decoder.layers]
            for name, parameter in chunk.named_parameters():
                name = re.sub(r"(?<=layers\.)\d+", lambda n, numbers=numbers: str(numbers[int(n[0])]), name)
                name, _, index = _stacked(name.removesuffix(".weight")).partition("@")
                yield name, parameter, lambda whole, name=name, index=index: _part(name, whole[name], index)

    def expect(self, batch):
        return reference.expect(self.weights, self.biases, self.config, self.options, batch)

    def check_step(self, batch):
        """Token losses, every gradient, each layer's report and the moved bias. Returns the reference's result."""
        expected = self.expect(batch)
        seen = run_schedule(self.model, batch, with_prepass)
        if parallel_state.is_pipeline_last_stage():
            context = parallel_state.get_context_parallel_group()
            own = expected.token_losses[:, parallel_state.get_data_parallel_rank()]
            assert_close(torch.stack(seen), own[..., batch.places(context.rank(), context.size())], name="losses")
        self.check_gradients(expected)
        if self.routers:
            self.check_reports(expected, self.config.finalize_model_grads_func.reports, batch)
        for index, (requested, *_) in expected.layers.items():
            self.biases[index] = oracle.bias_update(self.biases[index], requested, self.options.bias.rate)
        return expected

    def check_gradients(self, expected):
        for name, parameter, part in self.parameters():
            assert_close(parameter.main_grad / self.loss_scale, part(expected.gradients), name=name)

    def check_reports(self, expected, reports, batch):
        for index, router in self.routers.items():
            (requested, kept, losses), report = expected.layers[index], reports[f"layers.{index}"].cpu()
            assert (report.requested.tolist(), report.kept.tolist()) == (requested.tolist(), kept.tolist())
            drops = self.options.capacity.policy != "dropless" and self.options.capacity.overflow == "drop"
            assert drops != torch.equal(requested, kept), "drops are untested"
            assert report.losses.keys() == losses.keys()
            # The reference counts an empty balance batch, or a masked prompt, as the objective does. A log does not.
            if batch.loss_mask.all():
                for term, loss in losses.items():
                    assert_close(report.losses[term], loss, name=f"logged {term}")
            moved = oracle.bias_update(self.biases[index], requested, self.options.bias.rate) - self.biases[index]
            assert_close(router.balancer.bias.cpu() - self.biases[index], moved, name="the bias's step")

    def check_optimizer(self, expected):
        """The norm, and one clipped SGD step that is large enough to be measured against fp32 weights."""
        norm = torch.stack([gradient.norm() for gradient in expected.gradients.values()]).norm()
        rate, limit = 500.0, norm.item() / 2
        settings = OptimizerConfig(optimizer="sgd", lr=rate, sgd_momentum=0.0, weight_decay=0.0, clip_grad=limit)
        _, measured, _ = get_megatron_optimizer(settings, self.model, use_gloo_process_groups=False).step()
        assert_close(torch.as_tensor(measured).squeeze(), norm, name="norm")
        for name, parameter, part in self.parameters():
            step = part(self.weights).double() - parameter.cpu().double()
            assert_close(step, rate * limit / (norm + 1e-6) * part(expected.gradients), name=f"step of {name}")


def _stacked(name):
    """A stock expert's weight, as the stacked tensor's name and its index there."""
    return re.sub(r"local_experts\.(\d+)\.linear_fc(\d)", r"w\2@\1", name)


def _part(name, whole, index):
    group = parallel_state.get_tensor_model_parallel_group()
    if ".experts." in name:
        experts = parallel_state.get_expert_model_parallel_group()
        group = parallel_state.get_expert_tensor_parallel_group()
        whole = whole.chunk(experts.size())[experts.rank()]
        whole = whole[int(index)] if index else whole
    if name.endswith(("fc1", "w1")):
        return torch.cat([half.chunk(group.size(), -2)[group.rank()] for half in whole.chunk(2, -2)], -2)
    if name.endswith(("fc2", "w2", "linear_proj")):
        return whole.chunk(group.size(), -1)[group.rank()]
    if name.endswith(("linear_qkv", "word_embeddings", "output_layer")):
        return whole.chunk(group.size())[group.rank()]
    return whole
