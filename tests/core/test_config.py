import dataclasses
import subprocess
import sys

import pytest

from moe_plugin import Balance, BalanceLoss, ConfigError, MoEConfig
from moe_plugin.config.fields import build
from moe_plugin.config.schedules import value_at
from tests.core.reference import SHAPE


@pytest.mark.parametrize(
    ("values", "start", "fix"),
    [
        ({"topk": 2}, "topk is not", "moe.top_k?"),
        ({"balance": {"coef": 1}}, "balance.coef is not", "moe.balance.coeff?"),
        ({"top_k": 9}, "top_k=9", "num_experts=8"),
        ({"top_k": 1}, "top_k=1", "normalize=false"),
        ({"top_k": 2.5}, "top_k=2.5", "whole number"),
        ({"top_k": True}, "top_k=True", "whole number"),
        ({"hidden_size": "12"}, "hidden_size='12'", "whole number"),
        ({"hidden_size": 10**400}, "hidden_size=1", "whole number"),
        ({"expert_width": 0}, "expert_width=0", "between 1 and"),
        ({"normalize": "no"}, "normalize='no'", "true or false"),
        ({"shared_gate": True}, "shared_gate=True", "shared_width"),
        ({"num_groups": 3}, "num_groups=3", "divide"),
        ({"num_groups": 8}, "group_top_k=1", "raise it"),
        ({"num_groups": 2, "group_score_k": 5}, "group_score_k=5", "between 1 and 4"),
        ({"score": "tanh"}, "score='tanh'", "sigmoid"),
        ({"merge": "olmoe"}, "merge='olmoe'", "olmo?"),
        ({"merge": {"routed": 0}}, "merge.routed=0", "above 0"),
        ({"z_loss_coeff": float("nan")}, "z_loss_coeff=nan", "finite"),
        ({"balance": 0.01}, "balance=0.01", "scope, coeff"),
        ({"balance": {"coeff": -1}}, "balance.coeff=-1", "at least 0"),
        ({"balance": {"coeff": []}}, "balance.coeff=()", "points"),
        ({"balance": {"coeff": [[5, 1], [5, 0]]}}, "balance.coeff=", "rising"),
        ({"balance": {"extra": [{"scope": "global"}]}}, "balance.extra[0].scope='global'", "exact_global"),
        ({"balance": {"coeff": 1, "extra": [{"coeff": 1}]}}, "balance.extra=", "repeats a scope"),
        ({"bias": {"controller": "sing"}}, "bias.controller='sing'", "sign?"),
        ({"capacity": {"factor": 0}}, "capacity.factor=0", "above 0"),
        ({"capacity": {"max_tokens": 0}}, "capacity.max_tokens=0", "between 1 and"),
        ({"capacity": {"policy": "ranks"}}, "capacity.policy='ranks'", "rank?"),
        ({"dispatcher": "all2all"}, "dispatcher='all2all'", "alltoall?"),
        ({"experts": "triton", "triton": False}, "experts='triton'", "experts=auto"),
    ],
)
def test_an_error_is_one_line_with_the_key_the_value_and_the_fix(values, start, fix):
    with pytest.raises(ConfigError) as caught:
        build(MoEConfig, SHAPE | values, "moe.")
    message = str(caught.value)
    assert message.startswith("moe." + start) and fix in message and "\n" not in message


def test_a_missing_setting_is_named():
    with pytest.raises(ConfigError, match="expert_width has no default"):
        build(MoEConfig, {"hidden_size": 4})


def test_mappings_become_frozen_options_and_survive_a_round_trip():
    balance = {"scope": "Instance", "coeff": [[0, 1], [9, 0]], "extra": [{"coeff": 2}]}
    config = MoEConfig(**SHAPE, balance=balance, merge={"routed": 2.5})
    assert config.balance == Balance("instance", ((0, 1.0), (9, 0.0)), (BalanceLoss("local", 2.0),))
    assert hash(build(MoEConfig, dataclasses.asdict(config))) == hash(config)


def test_a_schedule_is_linear_between_points_and_level_outside():
    schedule = ((10, 1.0), (20, 3.0), (21, 0.0))
    assert [value_at(schedule, step) for step in (0, 10, 15, 20, 21, 99)] == [1, 1, 2, 3, 0, 0]


def test_checking_a_config_does_not_import_pytorch():
    script = "import sys, moe_plugin; moe_plugin.MoEConfig(4, 4, 4, 2); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
