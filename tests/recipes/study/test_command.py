import json
import subprocess
import sys

import pytest

from moe_plugin import notices
from moe_plugin_recipes.cli import main

TINY = ["hidden_size=16", "expert_width=8", "sequence_length=8", "eval_sequences=2", "steps=3", "layers=1"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("too short")


def test_json_is_alone_on_stdout(capsys, tmp_path):
    notices.log_once.cache_clear()
    shape = ["hidden_size=16", "expert_width=8", "shared_width=8", "num_experts=6", "backward_seeds=1"]
    assert main(["study", "merge", "--json", *shape]) == 0
    out, err = capsys.readouterr()
    assert all({"output_rms", "input_grad_rms", "cosine"} <= rule.keys() for rule in json.loads(out).values())
    assert "auto" in err  # The layer did have something to say.
    assert (tmp_path / "runs/studies/merge.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("study", "rows"),
    [
        (
            "gerrymandering",
            [
                "uniform scores",
                "six tokens",
                "two experts, split 1:3",
                "16 of 64 experts",
                "Centred product",
                "Top-K margin",
            ],
        ),
        ("scopes", ["instance", "local", "synchronized", "online_global", "exact_global", "bias", "none"]),
        ("granularity", ["coarse ", "coarse_shared", "fine ", "fine_shared"]),
    ],
)
def test_a_training_study_prints_a_table_and_saves_a_figure(study, rows, capsys, tmp_path):
    assert main(["study", study, *TINY, "seeds=2", "--figure", "new/figure.svg"]) == 0
    out = capsys.readouterr().out
    assert all(f"| {row}" in out for row in rows) and " ± " in out and "nan" not in out
    assert "Cross-entropy" in (tmp_path / "new/figure.svg").read_text()


def test_divergence_is_one_line(capsys):
    assert main(["study", "granularity", *TINY, "lr=1e30"]) == 1
    assert "lower lr=1e+30" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("merg", "choose from"),
        ("merge sedes=2", "Did you mean seeds?"),
        ("merge seeds", "write key=value"),
        ("merge seeds=[1", "cannot be read"),
        ("merge seeds=0", "seeds=0 is out of range"),
        ("merge top_k=1", "use at least 2"),
        ("merge top_k=49", ": top_k=49 exceeds num_experts=48"),
        ("merge hidden_size=262144 expert_width=262144", "GiB"),
        ("merge --figure plot.doc", "end it with one of .png"),
        ("merge --figure short.txt/plot.png", "cannot be written"),
        ("gerrymandering low=0.1", "below high=0.05"),
        ("gerrymandering branch_at=1", "on each side"),
        ("scopes ranks=1", "would make synchronized equal local"),
        ("scopes batch=4", "would make local equal instance"),
        ("scopes batch=10", "multiple of ranks × microbatches = 4"),
        ("scopes batch=4000000000", "GiB"),
        ("scopes heads=5", "must divide hidden_size=64"),
        ("scopes domains=[short.txt]", "at least two"),
        ("scopes domains=[short.txt,nowhere]", "domains='nowhere'"),
        ("scopes sequence_length=10000000", "too few to hold out"),
        ("granularity split=5", "must divide expert_width=64"),
        ("granularity top_k=2", "use at least 3"),
    ],
)
def test_a_bad_setting(arguments, expected, capsys):
    assert main(["study", *arguments.split()]) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert expected in line and not out


def test_help_and_errors_do_not_wait_for_pytorch():
    script = (
        "import contextlib, sys; from moe_plugin_recipes.cli import main\n"
        "with contextlib.suppress(SystemExit): main(['study', 'scopes', '--help'])\n"
        "assert main(['study', 'merge', 'seeds=0']) == main(['study', 'scopes', '--figure', 'x']) == 2\n"
        "assert not {'torch', 'matplotlib'} & sys.modules.keys()"
    )
    assert "bias_rate=0.01" in subprocess.check_output([sys.executable, "-c", script], text=True)
