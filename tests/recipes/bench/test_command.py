"""The command around the measurements, which are scripted here."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from moe_plugin_recipes.bench.plan import StepCase
from moe_plugin_recipes.bench.workers import Workers
from moe_plugin_recipes.cli import main
from tests.recipes.bench.runs import recorded_run

TIMED = {"ms_min": 1, "ms_max": 9, "tflops": 1, "imbalance": 1, "variant": "scripted"}
TIMED |= {"device": "none", "ranks": 1, "gpus": 0, "versions": {}, "env": {}}
OF_STEPS = {"tokens": 8, "routing": "some steps", "vocabulary": 2, "monitor_share": 0.01, "monitor_share_error": 0}


@pytest.fixture(autouse=True)
def keep_logging(monkeypatch):
    monkeypatch.setattr("moe_plugin_recipes.cli._configure_output", lambda: None)


@pytest.fixture
def bench(monkeypatch, capsys):
    clock = [0]  # Each job takes a second.
    monkeypatch.setattr("moe_plugin_recipes.bench.command.time", SimpleNamespace(monotonic=lambda: clock[0]))

    def run(script, *options):
        def outcome(_, job, seconds):
            clock[0] += 1
            if job.counting:
                return {"peak_bytes": 1}
            if (scripted := script.get(job.case.contender)) is KeyboardInterrupt:
                raise scripted
            timed = TIMED | (OF_STEPS if isinstance(job.case, StepCase) else {})
            return scripted or timed | {"ms": {"floor": 2, "megatron": 8}.get(job.case.contender, 4)}

        monkeypatch.setattr(Workers, "run", outcome)
        code = main(
            ["bench", *([] if "--suite" in options else ["--shape", "olmo-mini"]), "--peers", "grouped_mm", *options]
        )
        return code, *capsys.readouterr()

    return run


def test_a_failed_peer_is_named_and_fails_the_command_after_the_rest(bench):
    code, out, err = bench({"megatron": {"failed": "it broke"}}, "--json")
    rows = {row["contender"]: row for row in json.loads(out)}
    assert code == 1 and set(rows) == {"floor", "moe-plugin", "grouped_mm"}
    assert "failed: megatron (olmo-mini" in err and "it broke" in err
    assert (rows["moe-plugin"]["over_floor"], rows["moe-plugin"]["over_megatron"]) == (2, None)


def test_our_failure_fails_the_command(bench):
    code, out, _ = bench({"moe-plugin": {"failed": "wrong: output"}})
    assert code == 1 and "failed: moe-plugin" in out and "grouped_mm" in out


def test_a_peer_that_hangs_does_so_once(bench):
    _, out, _ = bench({"grouped_mm": {"failed": "no result", "hung": True}})
    assert out.count("no result") == out.count("not tried") == 1


def test_an_interrupted_run_prints_what_it_has(bench):
    code, out, _ = bench({"grouped_mm": KeyboardInterrupt}, "--json")
    assert code == 130 and [row["over_megatron"] for row in json.loads(out)] == [0.25, 0.5, 1]


def test_the_suite_covers_the_grid_labels_it_and_draws_it(bench, tmp_path):
    chart = tmp_path / "chart.svg"
    code, out, _ = bench({}, "--suite", "--run", str(recorded_run(tmp_path)), "--chart", str(chart), "--json")
    rows = json.loads(out)
    assert code == 0 and all({"shape", "contender", "ms"} <= row.keys() for row in rows)
    layers = [row for row in rows if row["kind"] == "layer" and row["contender"] == "moe-plugin"]
    assert len({row["shape"] for row in layers}) in (2, 3)
    tokens, grid = layers[0]["tokens"], [(x["tokens"], x["routing"], x["main_grad"]) for x in layers]
    assert set(grid) == {
        *((count, "uniform", main_grad) for count in (tokens, tokens // 4) for main_grad in (False, True)),
        *((tokens, routing, False) for routing in ("skewed", "recorded")),
        (10 * tokens // 4, "uniform", False),
    }
    assert all("step 20, layers.1, resampled" in row["recorded"] for row in layers if row["routing"] == "recorded")
    assert [row["contender"] for row in rows if row["kind"] == "step"] == ["megatron", "moe-plugin"]
    assert all(text in chart.read_text() for text in ("recorded routing", "fp32 main_grad", "say nothing about a GPU"))


def test_a_time_limit_keeps_the_first_cases_and_names_the_rest(bench):
    code, out, _ = bench({}, "--time-limit", "5", "--main-grad", "both")
    assert code == 0 and out.count("scripted") == 4 and out.count("skipped: ") == 12
    assert "uncounted: megatron (olmo-mini, 512 tokens, router routing): --time-limit ran out" in out


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ("--shape finets", "Did you mean finest?"),
        ("--shape 64,32,8", "five integers"),
        ("--shape 64,32,0,4,8", "top_k=8"),
        ("--shape 8,32,0,16,2", "hidden must be"),
        ("--shape 64,32,0,4,2 --routing skewed", "choose router or uniform"),
        ("--tokens 0", "at least 1"),
        ("--ranks 2", "add --dispatchers"),
        ("--dispatchers --ranks 3 --shape fine", "3 ranks cannot share"),
        ("--dispatchers --peers liger", "--peers would have no effect with --dispatchers"),
        ("--suite --tokens 8 --main-grad", "--tokens and --main-grad would have no effect with --suite"),
        ("--step --run there", "--run would have no effect with --step"),
        ("--routing recorded", "give both"),
        ("--run nowhere", "holds no routing record"),
        ("--chart chart.doc", "end it with one of .png"),
        ("--step olmo-tinny", "Did you mean olmo-tiny?"),
        ("--step moe.merge=equal_branch_mass", "cannot follow moe.merge"),
        ("--step moe.score=sqrtsoftplus", "cannot follow moe.score"),
        ("--step parallel.devices=2", "cannot follow parallel.devices"),
    ],
)
def test_bad_options_get_one_line(options, hint, capsys):
    assert main(["bench", *options.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and hint in err and err.count("\n") == 1


def test_help_and_errors_do_not_import_torch():
    program = """if True:
        import atexit, sys
        from moe_plugin_recipes.cli import main
        atexit.register(lambda: print("torch" in sys.modules))
        main(["bench", "--dispatchers", "--ranks", "3", "--shape", "64,32,0,8,2"])
        main(["bench", "--help"])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("False\n")
