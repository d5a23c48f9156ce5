import pytest

from integration.convert.memory import WIDE, measure


@pytest.mark.slow
def test_a_deeper_model_needs_no_more_memory():
    shallow, deep = (measure(**WIDE, num_hidden_layers=layers) for layers in (2, 8))
    for direction in ("import", "export"):
        assert deep[direction] - shallow[direction] < deep["layer"], direction
