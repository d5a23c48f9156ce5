"""The command around the measurements, which are scripted here."""

import json
import subprocess
import sys

import pytest

from moe_plugin_recipes.bench.workers import Workers
from moe_plugin_recipes.cli import main

TIMED = {"ms_min": 1, "ms_max": 9, "tflops": 1, "imbalance": 1, "variant": "scripted"}
TIMED |= {"device": "none", "ranks": 1, "gpus": 0, "versions": {}}


@pytest.fixture(autouse=True)
def keep_logging(monkeypatch):
    monkeypatch.setattr("moe_plugin_recipes.cli._configure_output", lambda: None)


@pytest.fixture
def bench(monkeypatch, capsys):
    def run(script, *options):
        def outcome(_, job):
            if job.counting:
                return {"peak_bytes": 1}
            if (scripted := script.get(job.case.contender)) is KeyboardInterrupt:
                raise scripted
            return scripted or TIMED | {"ms": {"floor": 2, "megatron": 8}.get(job.case.contender, 4)}

        monkeypatch.setattr(Workers, "run", outcome)
        code = main(["bench", "--shape", "olmo-mini", "--peers", "grouped_mm", *options])
        return code, *capsys.readouterr()

    return run


def test_a_failed_peer_is_named_and_the_rest_go_on(bench):
    code, out, err = bench({"megatron": {"failed": "it broke"}}, "--json")
    rows = {row["contender"]: row for row in json.loads(out)}
    assert code == 0 and set(rows) == {"floor", "moe-plugin", "grouped_mm"}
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
        ("--dispatchers --peers liger", "drop them"),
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
