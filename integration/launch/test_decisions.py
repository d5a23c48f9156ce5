"""Whole jobs through Megatron's own parser and the launcher's decision, as dry runs in one process."""

import warnings

import pytest

from integration.launch.jobs import MODEL, dry_run, ours
from integration.ranks import run_ranks
from moe_plugin import ConfigError

REFUSED = [
    ("--num-attention-heads 3", r"Megatron refuses the job's flags \(arguments.py:\d+\): .*num_attention_heads"),
    ("--spec integration.launch.own_specs olmo", "already has our layer"),
    ("--logits-load-dir teacher --plugin moe.balance.scope=exact_global moe.balance.coeff=1", "offline distillation"),
]


def decisions():
    for flags, refusal in REFUSED:
        with pytest.raises(ConfigError, match=refusal):
            dry_run(f"{MODEL} --train-iters 1 {flags}", 1)
    with pytest.raises(ConfigError, match="already has our layer"):  # This one shows only when it is built.
        ours("--train-iters 1 --spec integration.launch.own_specs by_install")

    with warnings.catch_warnings(record=True) as heard:
        dry_run(f"{MODEL.replace('--mock-data', '')} --train-iters 1", 1)
    assert any("No data source is declared" in str(warning.message) for warning in heard)


def test_bad_jobs_are_refused():
    run_ranks(1, decisions)
