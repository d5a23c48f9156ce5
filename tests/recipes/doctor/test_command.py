"""The doctor reports this machine truly, and its check fails when the layer is wrong."""

import json

import pytest
import torch

from moe_plugin import experts
from moe_plugin_recipes.cli import main


def test_a_sound_machine(capsys):
    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["ok"] and torch.__version__.startswith(report["versions"]["torch"].partition("+")[0])
    assert len(report["checks"]) == (4 if torch.cuda.is_available() else 2) * len(report["devices"])
    assert all(0 < check["error"] <= check["limit"] for check in report["checks"])
    takes = [path["takes"] for path in report["auto"]]
    assert takes[:3] == [*["grouped_mm" if torch.cuda.is_available() else "torch"] * 2, "local"]


def test_tf32_is_off_for_the_check_alone(request):
    matmul, seen = torch.backends.cuda.matmul, set()
    matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(matmul.allow_tf32)):
        assert main(["doctor"]) == 0
    assert seen == {False} and matmul.allow_tf32


def wrong_gradient(y):
    y.register_hook(lambda gradient: gradient * 1.05)
    return y


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (wrong_gradient, "FAILED: relative error 5.0e-02 in"),
        (lambda y: y * torch.nan, "is not finite"),
        (lambda y: y.view(7), "FAILED: RuntimeError"),
    ],
)
def test_a_faulty_kernel(fault, said, capsys, monkeypatch):
    sound = experts.routed_experts
    monkeypatch.setattr(experts, "routed_experts", lambda *args, **kwargs: fault(sound(*args, **kwargs)))
    assert main(["doctor"]) == 1
    printed = capsys.readouterr().out
    assert said in printed and "do not train here" in printed
