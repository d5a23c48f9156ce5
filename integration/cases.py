"""Many cases on one start of the ranks, with a verdict for each."""

import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

from integration.ranks import run_ranks


def run_cases(world, cases, **options):
    """Each case is `(function, *arguments)`. Returns None for each that passed on every rank, or else the error.

    A failure may leave ranks inside different collectives, so the later cases get new ranks.
    """
    faults = []
    while remaining := cases[len(faults) :]:
        with tempfile.NamedTemporaryFile() as passed:
            try:
                run_ranks(world, _run, remaining, passed.name, **options)
                faults += [None] * len(remaining)
            except AssertionError as error:
                faults += [None] * min(Path(passed.name).stat().st_size, len(remaining) - 1) + [str(error)]
    return faults


def faults_fixture(world, cases):
    """A module's fixture that runs all `cases`, and maps each to its error or to None."""

    @pytest.fixture(scope="module")
    def faults():
        return dict(zip(cases, run_cases(world, cases), strict=True))

    return faults


def case_name(case):
    return "-".join([case[0].__name__, *map(str, case[1:])])


def _run(cases, passed):
    for number, (function, *arguments) in enumerate(cases, 1):
        function(*arguments)
        dist.barrier()
        if dist.get_rank() == 0:
            Path(passed).write_bytes(bytes(number))
        dist.barrier()
