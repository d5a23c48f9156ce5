"""Where Megatron's CUDA graphs, reruns and overlap schedule leave us no hook."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from megatron.core.full_cuda_graph import FullCudaGraphWrapper
from megatron.core.transformer import cuda_graphs
from megatron.core.utils import unwrap_model
from torch import nn


def is_building_graphs() -> bool:
    """Whether either implementation of partial graphs is warming up or capturing."""
    return cuda_graphs.is_graph_capturing()


@functools.cache
def wrap_whole_steps(run: Callable[..., Any], before_rerun: Callable[[list[nn.Module]], None]) -> None:
    """Have the two wrappers of a schedule call `run(wrapper, **keywords)`, for the rest of the process.

    All versions: the whole-iteration graph captures `finalize_model_grads_func`, our only other moment at the end of a
    step. Since 0.18, a step that overflows `moe_expert_rank_capacity_factor` or the paged stash is run again.
    """

    def wrap(wrapper: Any) -> None:
        call = wrapper.__call__
        wrapper.__call__ = lambda self, **keywords: run(functools.partial(call, self), **keywords)

    wrap(FullCudaGraphWrapper)
    if importlib.util.find_spec(stash := "megatron.core.transformer.moe.paged_stash"):
        runner = importlib.import_module(stash).PagedStashRunner
        wrap(runner)
        prepare = runner.prepare_for_rerun

        def prepare_for_rerun(self: Any, is_training: bool = True) -> None:
            if is_training:
                before_rerun(self.model)
            prepare(self, is_training=is_training)

        runner.prepare_for_rerun = prepare_for_rerun


class MethodHooks:
    """Forward hooks for one method of one module. Like PyTorch's handles, it has `remove`."""

    def __init__(self, module: Any, name: str, before: Callable[..., None] | None, after: Callable[..., None]) -> None:
        self._module, self._name, self._earlier = module, name, vars(module).get(name)
        self._active, method = True, getattr(module, name)

        def call(*args: Any, **keywords: Any) -> Any:
            if self._active and before is not None:
                before(module, args)
            output = method(*args, **keywords)
            if self._active:
                after(module, args, keywords, output)
            return output

        self._call = vars(module)[name] = call

    def remove(self) -> None:
        self._active = False  # Later hooks may still call this one.
        if vars(self._module).get(self._name) is self._call:
            del vars(self._module)[self._name]
            if self._earlier is not None:
                vars(self._module)[self._name] = self._earlier


def hook_overlapped_start(chunk: nn.Module, after: Callable[..., None]) -> MethodHooks:
    """All versions: the overlap schedule never calls a model's `forward`. Each microbatch starts with this method."""
    return MethodHooks(unwrap_model(chunk), "build_schedule_plan", None, after)


def hook_overlapped_losses(
    chunk: nn.Module, before: Callable[..., None] | None, after: Callable[..., None]
) -> MethodHooks:
    """And this private one gives its losses, those of multi-token prediction included."""
    return MethodHooks(unwrap_model(chunk), "_postprocess", before, after)
