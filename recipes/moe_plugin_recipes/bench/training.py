"""A recipe's model under Megatron's own DDP, schedule and optimizer, with our MoE layers or with its own."""

import dataclasses
import gc
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.module import Float16Module
from torch import Tensor

from moe_plugin_recipes.bench.megatron_layers import experts_of, layer_parameters
from moe_plugin_recipes.bench.stock_settings import stock_settings
from moe_plugin_recipes.data import Corpus
from moe_plugin_recipes.recipe import Recipe
from moe_plugin_recipes.training.model import gpt_module

# By a part of a parameter's name. The whole gradient's norm would hide a fault in the router's.
_FAMILIES = {"router gradient": ".router.", "routed experts' gradient": ".experts.", "whole gradient": ""}


class Training:
    """The weights and the batches are the same for a `stock` model as for ours."""

    def __init__(self, recipe: Recipe, corpus: Corpus, device: torch.device, stock: bool) -> None:
        module = gpt_module(recipe, corpus.vocab_size, device.type == "cuda")
        config, engine = module.config, module.config.transformer_impl == "transformer_engine"
        self.model = cast(Any, module.build(pre_process=True, post_process=True, vp_stage=None)).to(device)
        if stock:
            vars(config).update(stock_settings(recipe), moe_permute_fusion=engine, moe_router_fusion=engine)
            _use_stock_layers(self.model, engine, device)
            gc.collect()  # Our layers have reference cycles, and must not count in stock's memory.
            self.variant = "Transformer Engine, fused" if engine else "local experts"
        else:
            self.variant = experts_of(self.model.decoder.layers[-1].mlp, main_grad=True)
        for part in self.model.modules():
            # As gradient_accumulation_fusion would, which needs Apex only for the output layer.
            if hasattr(part, "fuse_wgrad_accumulation"):
                part.fuse_wgrad_accumulation = True
        for parameter in self.model.parameters():
            tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        narrow = Float16Module(config, self.model) if config.bf16 else self.model
        self._ddp = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), narrow)
        precision = {"bf16": config.bf16, "params_dtype": config.params_dtype, "use_distributed_optimizer": False}
        options = dataclasses.replace(module.optimizer_config, **precision)
        self._optimizer = get_megatron_optimizer(options, [self._ddp], use_gloo_process_groups=False)
        config.grad_scale_func, config.finalize_model_grads_func = self._optimizer.scale_loss, finalize_model_grads
        self._train, self._warmup, self._device = recipe.train, module.warmup_steps, device
        self._sequences, self._steps = corpus.training(recipe.train.seed), 0

    def next_batch(self) -> Tensor:
        """`[microbatches, sequences, S+1]`. Reading it is no part of a step."""
        train, first = self._train, self._steps * self._train.global_batch
        tokens = np.stack([self._sequences[first + number] for number in range(train.global_batch)])
        self._steps += 1
        tensor_parallel.model_parallel_cuda_manual_seed(self._steps)  # for dropout
        for group in self._optimizer.param_groups:
            group["lr"] = train.lr * min(1, self._steps / max(self._warmup, 1))
            group["weight_decay"] = train.weight_decay * group["wd_mult"]
        return torch.from_numpy(tokens).to(self._device).unflatten(0, (-1, train.micro_batch))

    def step(self, batch: Tensor) -> None:
        self._backward(batch)
        self._optimizer.step()

    def traced_step(self) -> dict[str, float]:
        """The next step's loss and gradient norms."""
        losses = self._backward(self.next_batch())
        # By rows first: a CPU's fp32 norm of millions of values keeps only three digits.
        norms = {name: w.main_grad.norm(dim=-1).double().norm() for name, w in self.model.named_parameters()}
        trace = {"loss": torch.stack(losses).mean()}
        for family, part in _FAMILIES.items():
            trace[family] = torch.stack([norm for name, norm in norms.items() if part in name]).norm()
        self._optimizer.step()
        return {name: float(value) for name, value in trace.items()}

    def _backward(self, batch: Tensor) -> list[Tensor]:
        self._ddp.zero_grad_buffer()
        self._optimizer.zero_grad()
        return get_forward_backward_func()(
            forward_step_func=_forward,
            data_iterator=iter(batch),
            model=[self._ddp],
            num_microbatches=len(batch),
            seq_length=batch.shape[2] - 1,
            micro_batch_size=batch.shape[1],
            forward_only=False,
        )


def _forward(microbatches: Iterator[Tensor], model: Any) -> tuple[Tensor, Any]:
    sequences = next(microbatches)
    tokens, labels = sequences[:, :-1].contiguous(), sequences[:, 1:].contiguous()
    positions = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
    return model(tokens, positions, None, labels=labels), lambda losses: (losses.mean(), losses.detach().mean())


@torch.no_grad()
def _use_stock_layers(model: Any, engine: bool, device: torch.device) -> None:
    spec = get_moe_module_spec(use_te=engine, num_experts=model.config.num_moe_experts, moe_grouped_gemm=engine)
    for layer in model.decoder.layers:
        if layer.is_moe_layer:
            ours, layer.mlp = layer.mlp, spec(config=model.config).to(device)
            layer.mlp.set_layer_number(layer.layer_number)
            theirs = layer_parameters(layer.mlp)
            for name, weights in layer_parameters(ours).items():
                for part, values in zip(theirs[name], torch.cat(weights).chunk(len(theirs[name])), strict=True):
                    part.copy_(values.view_as(part))
            if model.config.moe_shared_expert_gate:
                layer.mlp.shared_experts.gate_weight.copy_(ours.shared_experts.gate_weight)
