"""Trains a recipe for two steps on this rank, and measures the second."""

import gc
import weakref

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from integration.recipes.runs import as_torchrun
from moe_plugin.lightning import MegatronStrategy
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.training.model import gpt_module


class Counters(TorchDispatchMode):
    """The bytes that this rank's tensors hold, those that it sends to its expert group, and its products' FLOPs."""

    held = peak = sent = flops = 0

    def __init__(self):
        super().__init__()
        self.storages = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if name in ("mm", "addmm", "addmm_"):
            self.flops += 2 * args[-2].numel() * args[-1].shape[1]
        if func.namespace == "c10d" and name not in ("send", "recv_"):
            return self.collective(func, name, args)
        result = func(*args, **kwargs or {})
        for storage in (
            tensor.untyped_storage() for tensor in tensors(result) if not (tensor.is_meta or tensor.is_sparse)
        ):
            if storage not in self.storages:
                self.storages[storage] = weakref.finalize(storage, self.change, -storage.nbytes())
                self.change(storage.nbytes())
        return result

    def change(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def collective(self, func, name, args):
        group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
        if group.group_name == parallel_state.get_expert_model_parallel_group().group_name:
            filled, given = args[:2]
            if name == "alltoall_base_":
                self.sent += given.nbytes - given[: args[4][group.rank()]].nbytes
            elif name in ("_allgather_base_", "_reduce_scatter_base_"):
                self.sent += abs(filled.nbytes - given.nbytes)
        # Gloo's threads let go of a tensor whenever they are next scheduled, so they get copies.
        copies = tree_map_only(torch.Tensor, torch.clone, args)
        result = func(*copies)
        (result[-1] if isinstance(result, tuple) else result).wait()
        for tensor, copy in zip(tensors(args[0]), tensors(copies[0]), strict=True):
            tensor.data.copy_(copy)
        return result


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Meters(Callback):
    """Counts from the model's birth. `step` has the figures of the last step."""

    def __init__(self):
        self.counters = Counters()

    def setup(self, *_, **__):
        self.counters.__enter__()

    def on_train_batch_start(self, _, module, *__):
        counters = self.counters
        for chunk in module.chunks:
            chunk.set_input_tensor(None)  # Megatron keeps a stage's last input until its next.
        gc.collect()
        counters.sent, counters.flops, counters.peak, self.rest = 0, 0, counters.held, counters.held

    def on_train_batch_end(self, *_):
        self.step = {name: getattr(self.counters, name) for name in ("sent", "flops", "peak")} | {"rest": self.rest}

    def on_fit_end(self, *_):
        self.counters.__exit__(None, None, None)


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

    trainer.fit(module, batches())
    stage = parallel_state.get_pipeline_model_parallel_rank()
    return meters.step | {"stage": stage, "parameters": sum(parameter.numel() for parameter in module.parameters())}
