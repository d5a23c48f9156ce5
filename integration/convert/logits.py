"""The logits of the very model that `moe-plugin train` trains, before its first step and after its last."""

import contextlib
import io
import os

import pytest
import torch
from megatron.core import parallel_state

from integration.ranks import run_ranks
from integration.recipes.runs import train_here

TOKENS = torch.randint(256, (2, 17), generator=torch.Generator().manual_seed(0))
SHORT = (
    "model.sequence_length=16 train.global_batch=4 train.micro_batch=2 train.steps=3 train.lr=3e-3 "
    "train.validation_batches=0 log.progress=false log.tensorboard=false monitor.enabled=false parallel.accelerator=cpu"
)


def train_and_probe(world, commands, *, function=None, backend="gloo"):
    """For each command: `(logits before, logits after, loss before)`, with logits `[batch, sequence, rows]`."""
    results = []
    for ranks in zip(*run_ranks(world, function or probed, commands, backend=backend), strict=True):
        # Only the last stage has logits, and each tensor rank has its own part of the vocabulary.
        parts = dict(
            sorted({part: (before, after) for part, (before, _), (after, _) in ranks if before is not None}.items())
        )
        before, after = (torch.cat(moment, 2).transpose(0, 1) for moment in zip(*parts.values(), strict=True))
        results.append((before, after, ranks[0][1][1]))
    return results


def probed(commands):
    from moe_plugin.lightning import GPTModule

    def probe(module):
        seen = [None]
        layers = [chunk.output_layer for chunk in module.chunks if chunk.post_process]
        hooks = [
            layer.register_forward_hook(lambda *call: seen.append(call[2][0].float().cpu().clone())) for layer in layers
        ]
        device = module.trainer.strategy.root_device
        batch = {"tokens": TOKENS[:, :-1].to(device), "labels": TOKENS[:, 1:].to(device)}
        loss, _ = module.trainer.strategy.run_schedule(batch, training=False)
        for hook in hooks:
            hook.remove()
        probes.append((parallel_state.get_tensor_model_parallel_rank(), (seen[-1], loss)))

    probes = []
    GPTModule.on_train_start = GPTModule.on_train_end = probe
    train_here(*commands)
    return [(part, before, after) for (part, before), (_, after) in zip(probes[::2], probes[1::2], strict=True)]


def warnings_of(commands):
    texts = []
    for arguments in commands:
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            train_here(arguments)
        texts.append(errors.getvalue())
    return texts


def refusal_of(arguments):
    with contextlib.redirect_stderr(io.StringIO()) as errors, pytest.raises(AssertionError):
        train_here(arguments)
    return errors.getvalue()


def with_transformer_engines_keys(commands):
    """The local spec renames an MoE layer's norm in checkpoints, and Transformer Engine's does not."""
    from moe_plugin_recipes.training import model

    def spec(*args, **kwargs):
        block = local_spec(*args, **kwargs)
        for layer in block.layer_specs:
            layer.submodules.sharded_state_dict_keys_map.pop("pre_mlp_layernorm.", None)
        return block

    local_spec, model.get_gpt_decoder_block_spec = model.get_gpt_decoder_block_spec, spec
    return probed(commands)


def without_tf32(commands):
    """Transformer Engine would otherwise round the operands of fp32 products."""
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    return probed(commands)
