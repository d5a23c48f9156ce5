"""Values that change with the optimizer step."""

import itertools

from moe_plugin.config.fields import Options

# A constant, or (step, value) points joined by straight lines and held level before the first and after the last.
Schedule = float | tuple[tuple[int, float], ...]


def value_at(schedule: Schedule, step: int) -> float:
    if not isinstance(schedule, tuple):
        return schedule
    if step <= schedule[0][0]:
        return schedule[0][1]
    for (first, start), (last, end) in itertools.pairwise(schedule):
        if step < last:
            return start + (end - start) * (step - first) / (last - first)
    return schedule[-1][1]


def ever_positive(schedule: Schedule) -> bool:
    return any(value > 0 for _, value in schedule) if isinstance(schedule, tuple) else schedule > 0


def check_schedule(options: Options, name: str) -> None:
    schedule = getattr(options, name)
    if not isinstance(schedule, tuple):
        options.require_range(name, 0)
        return
    rising = all(first < last for (first, _), (last, _) in itertools.pairwise(schedule))
    valid = bool(schedule) and rising and all(step >= 0 and value >= 0 for step, value in schedule)
    options.require(name, valid, "must list [step, value] points with rising steps and nothing negative.")
