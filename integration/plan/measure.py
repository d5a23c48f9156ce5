"""Trains a recipe for two steps on this rank, and measures the second."""

import gc
import itertools

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from torch.profiler import ProfilerActivity, profile, record_function
from torch.utils._python_dispatch import TorchDispatchMode

from integration.recipes.runs import as_torchrun
from moe_plugin.lightning import MegatronStrategy
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.training.model import gpt_module


class Counters(TorchDispatchMode):
    """The bytes that this rank's collectives send to the others of its expert group, and its products' FLOPs."""

    sent = flops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        if func.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            if group.group_name == parallel_state.get_expert_model_parallel_group().group_name:
                name, (filled, given) = func.overloadpacket.__name__, args[:2]
                if name == "alltoall_base_":
                    self.sent += given.nbytes - given[: args[4][group.rank()]].nbytes
                elif name in ("_allgather_base_", "_reduce_scatter_base_"):
                    self.sent += abs(filled.nbytes - given.nbytes)
        return func(*args, **kwargs or {})


class Meters(Callback):
    """Bytes are counted in the first step, since counting them changes what is allocated."""

    def __init__(self):
        self.counters = Counters()
        self.meters = [self.counters, record_function("measured")]

    def on_train_batch_start(self, *_):
        self.meters[0].__enter__()

    def on_train_batch_end(self, *_):
        self.meters.pop(0).__exit__(None, None, None)


def measure(overrides, name="olmo-tiny"):
    as_torchrun()
    recipe = load_recipe(name, overrides)
    train, parallel, vocabulary = recipe.train, recipe.parallel, recipe.data.vocab_size or 256
    module, meters = gpt_module(recipe, vocabulary, on_gpu=False), Meters()
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    trainer = Trainer(
        strategy=MegatronStrategy(train.micro_batch, ddp=ddp, cluster_environment=TorchElasticEnvironment()),
        accelerator="cpu",
        devices=dist.get_world_size(),
        max_steps=2,
        callbacks=[meters],
        barebones=True,
    )

    def batches():
        generator = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())
        while True:
            shape = (train.global_batch // parallel.replicas, recipe.model.sequence_length + 1)
            tokens = torch.randint(vocabulary, shape, generator=generator)
            yield {"tokens": tokens[:, :-1], "labels": tokens[:, 1:]}

    gc.collect()  # An earlier model must not be released inside this trace.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        trainer.fit(module, batches())
    events = trace.profiler.kineto_results.events()
    step = next(event for event in events if event.name() == "measured")
    return {
        "stage": parallel_state.get_pipeline_model_parallel_rank(),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "sent": meters.counters.sent,
        "flops": meters.counters.flops,
    } | _memory([event for event in events if event.name() == "[memory]"], step)


def _memory(changes, step):
    changes.sort(key=lambda event: event.start_ns())
    levels = list(zip(changes, itertools.accumulate(event.nbytes() for event in changes), strict=True))
    during = [level for event, level in levels if step.start_ns() <= event.start_ns() <= step.end_ns()]
    return {"rest": during[0], "peak": max(during)}
