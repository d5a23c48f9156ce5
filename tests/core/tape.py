"""A CUDA graph's behaviour on a CPU: a list of launches on fixed tensors, which is replayed without any Python."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import GridExecutor


class Tape(TorchDispatchMode):
    """Records PyTorch's operations and the interpreter's launches, with each Python number frozen as it was."""

    def __init__(self):
        super().__init__()
        self.launches = []  # (name, function)

    def record(self, run):
        launch = GridExecutor.__call__

        def launch_and_note(executor, *arguments, **options):
            self.launches.append((executor.fn.__name__, lambda: launch(executor, *arguments, **options)))
            with _disable_current_modes():
                launch(executor, *arguments, **options)

        with mock.patch.object(GridExecutor, "__call__", launch_and_note), self:
            run()
        return self

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a graph cannot wait for the device"
        options = options or {}
        results = function(*arguments, **options)

        def again():
            for old, new in zip(tree_leaves(results), tree_leaves(function(*arguments, **options)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)

        name = function.overloadpacket.__name__
        if not (function.is_view or "empty" in name or name in ("_unsafe_view", "promote_types")):
            self.launches.append((name, again))
        return results

    @torch.no_grad()
    def replay(self):
        for _, launch in self.launches:
            launch()
