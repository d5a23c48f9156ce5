"""Runs stages, each in its own process group under its own time limit, and rewrites one page as each of them ends."""

import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass

from integration.gpu.stages import Stage
from moe_plugin.atomic import write_text

PAGE = "report.md"
PASSED, WAITING, RUNNING = "passed", "not run", "running"
GRACE = 3  # seconds in which an interrupted stage may print what it has
_MOST_CHARACTERS = 20_000


@dataclass
class Result:
    stage: Stage
    state: str = WAITING
    seconds: float = 0.0


class Runner:
    def __init__(self, rounds, folder, heading, footer=lambda: "", page=PAGE):
        self.folder, self.heading, self.footer, self.page = folder, heading, footer, page
        self.rounds = [[Result(stage) for stage in stages] for stages in rounds]
        self.results = [result for results in self.rounds for result in results]

    def run(self):
        """Whether every stage passed. One that fails does not keep the later ones from running."""
        self.folder.mkdir(parents=True, exist_ok=True)
        for results in self.rounds:
            self._run_round(results)
        return all(result.state == PASSED for result in self.results)

    def _run_round(self, results):
        started, running = time.monotonic(), {}

        def finish(process, state):
            result = running.pop(process)
            result.state, result.seconds = state, time.monotonic() - started
            _stop(process)
            self._write_page()
            print(f"{result.stage.name}: {state}, after {result.seconds:.0f} s", flush=True)

        try:
            for result in results:
                running[self._start(result.stage)], result.state = result, RUNNING
            self._write_page()
            while running:
                time.sleep(0.1)
                for process, result in list(running.items()):
                    if process.poll() is not None:
                        finish(process, f"FAILED with status {process.returncode}" if process.returncode else PASSED)
                    elif time.monotonic() - started > result.stage.seconds:
                        finish(process, f"FAILED: over its limit of {result.stage.seconds:g} s")
        finally:
            for process in list(running):
                finish(process, "interrupted")

    def _start(self, stage):
        with open(self._log(stage, "out"), "wb") as out, open(self._log(stage, "err"), "wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            return subprocess.Popen(stage.arguments, env=environment, start_new_session=True, **streams)

    def _log(self, stage, stream):
        return self.folder / f"{stage.name}.{stream}"

    def _write_page(self):
        parts = [self.heading, "| Stage | Result | Seconds | Limit |\n|---|---|--:|--:|"]
        for result in self.results:
            parts[1] += f"\n| {result.stage.name} | {result.state} | {result.seconds:.0f} | {result.stage.seconds:g} |"
            if result.state not in (WAITING, RUNNING):
                streams = ("out",) if result.state == PASSED else ("out", "err")
                logs = [self._log(result.stage, stream).read_text("utf-8", "replace") for stream in streams]
                shown = [f"$ python -m {result.stage.command}", *(log[-_MOST_CHARACTERS:].rstrip() for log in logs)]
                parts += [f"## {result.stage.name}: {result.state}", fenced("\n".join(shown))]
        write_text(self.folder / self.page, "\n\n".join([*parts, self.footer()]).rstrip() + "\n")


def fenced(text):
    """A Markdown code block that nothing in `text` can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"


def _stop(process):
    """Ends the stage's whole group, since a worker that outlived it would hold on to the GPU."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE)
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
