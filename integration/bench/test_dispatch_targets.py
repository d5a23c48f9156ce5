"""`bench --dispatch-targets`. `integration/hosts` runs its part for two hosts."""

import json

import pytest

from moe_plugin_recipes.cli import main

pytestmark = pytest.mark.usefixtures("quick_workers")


def figures(capfd, options):
    assert main(["bench", "--dispatch-targets", *options.split(), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


@pytest.mark.slow
def test_lending_is_checked_timed_and_within_its_budget(capfd):
    *timed, fullest = figures(capfd, "lending --shape 32,16,0,8,2 --tokens 64 --samples 2")
    assert len(timed) == 4 and all(row["quartiles"][0] <= row["figure"] <= row["quartiles"][1] for row in timed)
    assert (fullest["figure"], fullest["verdict"]) == (1, "met")


@pytest.mark.slow
def test_eight_ranks_send_two_thirds_of_megatrons_bytes(capfd):
    (row,) = figures(capfd, "bytes")
    assert 0.65 < row["figure"] <= 0.70


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("hosts", "needs two hosts"),
        ("--routing skewed", "no effect with --dispatch-targets"),
        ("lending --shape 32,16,0,7,2", "cannot be spread over 2 ranks"),
    ],
)
def test_bad_options_are_one_line(options, expected, capfd):
    assert main(["bench", "--dispatch-targets", *options.split()]) == 2
    assert expected in capfd.readouterr().err
