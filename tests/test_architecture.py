"""The architecture page's way of a token is the one that the code takes."""

import re
import sys
from pathlib import Path

import torch

from moe_plugin import MoE, MoEConfig, Step


def test_the_listed_functions_are_entered_in_that_order():
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    listed = re.findall(r"^\| [\w ]+ \| `([\w.]+)` \| `([\w/]+\.py)` \|", page, re.MULTILINE)
    layer, entered = MoE(MoEConfig(16, 8, 8, 2, 8, balance={"coeff": 0.1})), []
    step = Step(layer)

    def note(frame, event, _):
        if event == "call":
            entered.append((frame.f_code.co_qualname, frame.f_code.co_filename.rpartition("/moe_plugin/")[2]))

    sys.setprofile(note)
    try:
        step.begin()
        layer(torch.randn(9, 16)).sum().backward()
        step.end()
    finally:
        sys.setprofile(None)
    assert len(listed) > 10 and [call for call in dict.fromkeys(entered) if call in listed] == listed
