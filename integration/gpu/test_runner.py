"""The machinery of `make gpu`, on stages that are quick programs. CI runs the command itself."""

import os
import time

import psutil
import pytest

from integration.gpu import learning, stages
from integration.gpu.runner import PAGE, Runner
from integration.gpu.stages import Stage

PROGRAMS = {
    "speaks": "print('a ``` fence')",
    "dies": "import os; os.write(2, b'an illegal access \\xff'); os.abort()",
    "hangs": "import subprocess; child = subprocess.Popen(['sh', '-c', 'trap \"\" INT; exec sleep 600']); "
    "open('child', 'w').write(str(child.pid)); print('so far'); child.wait()",
    "reads": f"print('speaks: passed' in open('{PAGE}').read())",
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    for name, program in PROGRAMS.items():
        (folder / f"{name}.py").write_text(program)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        rounds = [[Stage("speaks", 60, "speaks"), Stage("dies", 60, "dies"), Stage("hangs", 3, "hangs")]]
        passed = Runner([*rounds, [Stage("reads", 60, "reads")]], folder, "# Heading").run()
    return passed, (folder / PAGE).read_text(), folder


def test_a_crash_fails_the_run_and_shows_its_errors(outcome):
    passed, page, _ = outcome
    assert not passed and "| dies | FAILED with status -6 |" in page and "an illegal access" in page


def test_a_hang_is_cut_off_with_its_children_and_keeps_its_output(outcome):
    _, page, folder = outcome
    assert "| hangs | FAILED: over its limit of 3 s |" in page and "so far" in page
    child, deadline = int((folder / "child").read_text()), time.monotonic() + 30
    while psutil.pid_exists(child) and psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline


def test_later_stages_run_and_find_the_earlier_results_written(outcome):
    assert "## reads: passed\n\n```text\n$ python -m reads\nTrue\n```" in outcome[1]


def test_output_cannot_leave_its_block(outcome):
    assert "````text\n$ python -m speaks\na ``` fence\n````" in outcome[1]


def test_the_limits_add_up_to_under_ten_minutes():
    assert sum(max(stage.seconds for stage in group) for group in stages.rounds(full=False)) < 590


@pytest.mark.parametrize(
    "stage", [stage for group in stages.rounds(full=True) for stage in group], ids=lambda s: s.name
)
def test_the_gpu_stages_name_options_and_tests_that_exist(stage, pytestconfig):
    from moe_plugin_recipes.cli import _parser

    module, *words = stage.arguments[2:]
    if module == "moe_plugin_recipes":
        assert _parser().parse_known_args(words)[1] == []
    for path, _, test in (word.partition("::") for word in words if os.sep in word):
        assert (pytestconfig.rootpath / path).exists()
        assert not test or f"def {test}" in (pytestconfig.rootpath / path).read_text()


CURVE = [5.5, 5.0, 4.5, 4.0, 3.5, 3.0]


@pytest.mark.parametrize(
    ("triton", "gain", "fault"),
    [
        ([*CURVE[:5], 3.05], 2, None),
        ([5.5, 5.05, *CURVE[2:]], 2, "part at point 2"),
        ([*CURVE[:5], 3.2], 2, "part at point 6"),
        ([*CURVE[:5], float("nan")], 2, "part at point 6"),
        (CURVE, 3, "fell by 2.50 nats"),
    ],
)
def test_the_verdict_on_two_curves(triton, gain, fault):
    found = learning.faults(triton, CURVE, "bf16", gain)
    assert fault in found[0] if fault else not found
