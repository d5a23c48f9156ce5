"""A monitored run's folder, for recorded routing."""

from tests.recipes.report.records import layers, write

# Of three layers in the last interval, by source. The second has the median imbalance.
LATE = [[[1] * 8] * 2, [[4, 0, 1, 1, 2, 0, 0, 0], [4, 0, 1, 3, 0, 0, 0, 0]], [[8, 0, 0, 0, 0, 0, 0, 0]] * 2]


def recorded_run(folder):
    def samples(step):
        counts = LATE if step == 20 else LATE[:1] * 3
        return {"samples": [(step, layer, requested, requested) for layer, requested in enumerate(counts)]}

    return write(folder / "run", samples, steps=[10, 20], shape=layers())
