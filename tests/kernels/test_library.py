"""Each registered operator keeps its schema, and its fake gives the real shapes, dtypes and strides."""

import copy
import pickle

import pytest
import torch

from moe_plugin_kernels import library, sort_slots
from moe_plugin_kernels.rule import Rule
from moe_plugin_kernels.tracing import Handle
from tests.kernels.oracle import DEVICE


def calls(backend):
    """Every slot is used, so that no result has undefined rows. Operands are transposed views."""
    generator = torch.Generator().manual_seed(0)

    def strided(*shape):
        return torch.randn(shape[::-1], generator=generator).to(DEVICE).permute(*reversed(range(len(shape))))

    logits, x, weights, w1, w2, pre = (strided(*s) for s in ((5, 3), (5, 8), (5, 2), (3, 12, 8), (3, 8, 6), (10, 12)))
    experts = logits.topk(2).indices
    slots, rows, hidden = sort_slots(experts, 3).tensors, strided(10, 8), strided(10, 6)
    scheduled = [*slots, library.schedule_tiles(slots)]
    rule = Rule(2, "sigmoid", mass=True, z=True)
    arguments = {
        "route": (logits, strided(3), logits[:, 0] > 0, None, *rule),
        "route_backward": (logits, experts, weights, strided(3), strided(1)[0], "sigmoid", True, 2.0),
        "count_needed_biases": (logits, strided(3), experts, "sigmoid", 10),
        "count_slots": (experts, 3),
        "sort_slots": (experts, 3, 10),
        "gather_rows": (x, slots),
        "sum_rows": (rows, None, slots),
        "gate_up": (x, weights, [w1.mT], strided(3, 12), scheduled, "swiglu", True, True, backend),
        "project": (hidden, [w2[0], w2[1:]], x, scheduled, True, backend),
        "down_backward": (rows, pre, weights, [w2], scheduled, "geglu", False, backend),
        "weight_grad": (rows, hidden, scheduled, 1, 2, backend),
        "activate": (pre, "gelu"),
        "activate_backward": (hidden, pre, "swiglu"),
    }
    return {name: (*given, backend) for name, given in arguments.items()}


def test_every_operator_is_covered():
    registered = {
        name
        for name, value in vars(library).items()
        if hasattr(value, "__wrapped__") and value is not library.operations
    }
    assert registered - {"add_to_main_grad", "schedule_tiles"} == set(calls("torch"))  # Compiled layers test those.


def test_schemas_and_fakes(backend):
    for name, arguments in calls(backend).items():
        operator = getattr(torch.ops.moe_plugin, name).default
        # The interpreter aliases its arguments' memory in a way that the schema's check cannot follow.
        checks = ("test_schema", "test_faketensor") if backend == "torch" else ("test_faketensor",)
        torch.library.opcheck(operator, arguments, test_utils=checks)


@pytest.mark.slow
def test_all_of_opcheck():
    for name, arguments in calls("triton" if DEVICE.type == "cuda" else "torch").items():
        torch.library.opcheck(getattr(torch.ops.moe_plugin, name).default, arguments)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda owner: pickle.loads(pickle.dumps(owner))])
def test_a_copy_gets_a_handle_of_its_own(duplicate):
    owner = torch.nn.Module()
    owner.handle = Handle(owner)
    other = duplicate(owner)
    assert Handle.owner(other.handle.key) is other and Handle.owner(owner.handle.key) is owner


def test_a_handle_does_not_keep_its_owner_alive():
    owner = torch.nn.Module()
    key = Handle(owner).key
    assert Handle.owner(key) is owner
    del owner
    with pytest.raises(KeyError):
        Handle.owner(key)
