"""Options → cases → workers → the report."""

import argparse
import json
import math
import os
import sys
import time

import torch

from moe_plugin import ConfigError
from moe_plugin_recipes.arguments import FigureFile
from moe_plugin_recipes.bench import report
from moe_plugin_recipes.bench.options import launched_ranks, step_cases
from moe_plugin_recipes.bench.plan import FLOOR, Case, Job, Settings, StepCase
from moe_plugin_recipes.bench.recorded import Recorded
from moe_plugin_recipes.bench.schedule import Batch, batches
from moe_plugin_recipes.bench.targets import STEP_RECIPE
from moe_plugin_recipes.bench.workers import Outcome, Workers
from moe_plugin_recipes.data import open_corpus

SUITE_SECONDS = 540  # on a GPU, so that with start-up and the report it fits into ten minutes
_TIMING_SHARE = 0.8  # of a batch's time; the rest is kept for counting
_OUT_OF_TIME = "--time-limit ran out"


def bench(arguments: argparse.Namespace, recorded: Recorded | None, chart_file: FigureFile | None) -> int:
    gpu = torch.cuda.is_available()
    end = time.monotonic() + (arguments.time_limit or (SUITE_SECONDS if arguments.suite and gpu else math.inf))
    settings = Settings(
        device="cuda" if gpu else "cpu",
        dtype=arguments.dtype or ("bf16" if gpu else "fp32"),
        transformer_engine=not arguments.no_transformer_engine,
        full_tuning=arguments.full_tuning,
        samples=arguments.samples or (5 if arguments.suite else 10 if arguments.step is None else 3),
        recorded=recorded,
    )
    steps = step_cases(arguments, STEP_RECIPE if gpu else "olmo-tiny")
    for case in steps[:1]:
        open_corpus(case.recipe.data, case.recipe.model.sequence_length)  # Bad data is refused here, in one line.
    leads = launched_ranks() == 1 or os.environ["RANK"] == "0"
    planned = batches(arguments, steps, gpu, leads)
    outcomes: report.Outcomes = {case: {"missing": b.missing} for b in planned if b.missing for case in b.cases}
    pending = [batch for batch in planned if not batch.missing]
    timeout, interrupted = arguments.timeout or (1800 if arguments.full_tuning or steps else 300), False
    try:
        for index, batch in enumerate(pending):
            seconds = (end - time.monotonic()) * batch.share / sum(later.share for later in pending[index:])
            with Workers(batch.entry, batch.team, timeout) as workers:
                _measure(workers, batch, settings, seconds, outcomes, leads)
    except KeyboardInterrupt:
        interrupted = True  # What has been measured is still worth printing.
    if leads:
        _publish(arguments, outcomes, settings, chart_file)
    failed = any("failed" in outcome for outcome in outcomes.values())
    # torchrun would stop the leading rank, and so the report, if another exited with an error.
    return 130 if interrupted else int(leads and failed)


def _measure(
    workers: Workers, batch: Batch, settings: Settings, seconds: float, outcomes: report.Outcomes, loud: bool
) -> None:
    def attempt(job: Job, until: float) -> Outcome:
        outcome = workers.run(job, left) if (left := until - time.monotonic()) > 0 else {"hung": True}
        return {"skipped": _OUT_OF_TIME} if "hung" in outcome and time.monotonic() >= until else outcome

    start, hung = time.monotonic(), set[str]()
    counted = [case for case in batch.cases if isinstance(case, Case) and case.contender != FLOOR]
    for case in batch.cases:
        if case.contender in hung:
            outcomes[case] = {"failed": "not tried, since an earlier case ran out of time; raise --timeout"}
            continue
        outcomes[case] = attempt(Job(case, settings), start + seconds * (_TIMING_SHARE if counted else 1))
        # Under torchrun, ranks might not agree on what to skip.
        if "hung" in outcomes[case] and (isinstance(case, StepCase) or not case.dispatcher):
            hung.add(case.contender)
        if loud and "skipped" not in outcomes[case]:
            print(report.progress(case, outcomes[case]), file=sys.stderr, flush=True)
    for case in counted:
        if "ms" in outcomes[case]:
            counts = attempt(Job(case, settings, counting=True), start + seconds)
            cause = counts.get("failed") or counts.get("skipped")
            outcomes[case] |= {"uncounted": cause} if cause else counts


def _publish(
    arguments: argparse.Namespace, outcomes: report.Outcomes, settings: Settings, chart_file: FigureFile | None
) -> None:
    rows = report.rows(outcomes, settings)
    print(json.dumps(rows, indent=2) if arguments.json else report.tables(rows))
    lines = report.absences(outcomes)
    if arguments.suite and not settings.recorded:
        lines.append("missing: recorded routing: give a monitored run's folder as --run")
    for line in lines:
        print(line, file=sys.stderr if arguments.json else sys.stdout)
    if chart_file:
        from moe_plugin_recipes.bench.chart import chart

        if (figure := chart(rows)) is None:
            raise ConfigError("--chart has nothing to compare, since no two layers were timed; see the causes above.")
        chart_file.save(figure)
