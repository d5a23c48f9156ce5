import pytest

from moe_plugin_recipes.bench.workers import Team, Workers

FAULTY = "integration.bench.faulty"


@pytest.mark.parametrize(
    ("ranks", "job", "cause"), [(1, "die", "exit code 7"), (2, "raise", "RuntimeError: an illegal memory access")]
)
def test_work_goes_on_in_new_processes_after_a_failure(ranks, job, cause, capfd):
    with Workers(FAULTY, Team.of(ranks), timeout=240) as workers:
        first = workers.run("work")
        assert workers.run("work") == first
        assert cause in workers.run(job)["failed"]
        assert workers.run("work")["process"] != first["process"]
    out, err = capfd.readouterr()
    assert not out and "remark" in err


def test_a_hang_ends():
    with Workers(FAULTY, Team.of(1), timeout=0.5) as workers:
        assert "--timeout" in workers.run("hang")["failed"]
