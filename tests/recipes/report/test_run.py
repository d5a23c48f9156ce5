"""A run's files → the numbers behind the charts."""

import numpy as np
import pytest

from moe_plugin_recipes.report.history import MOST_BYTES, History
from moe_plugin_recipes.report.run import POINTS, Run
from tests.recipes.report.records import layers, write


def test_a_long_run_keeps_its_means_and_its_one_spike(tmp_path):
    def values(step):
        spike = {"imbalance_worst": 9, "centred_product_worst": -1, "drop_rate": 0.3, "dropped": 300}
        return {"loss": step, "centred_product_worst": 0} | (spike if step == 1230 else {})

    run = Run("run", write(tmp_path, values, range(10, 20 * POINTS + 1, 10)))
    assert run.steps.tolist() == list(range(20, 20 * POINTS + 1, 20))
    assert run.curves["loss"] == pytest.approx(run.steps - 5)
    assert run.curves["imbalance_worst"][:, 0].tolist() == np.where(run.steps == 1240, 9, 3).tolist()
    assert run.curves["centred_product_worst"].min() == -1
    assert run.drops.rate == pytest.approx(0.3 / (2 * POINTS))
    assert run.drops.by_expert == pytest.approx([run.drops.rate] * 8)


def test_drops_are_shares_of_each_ones_own_requests(tmp_path):
    values = {"drop_rate": 0.1, "requested": [100, 300] * 4, "dropped": [0, 30] * 4, "traffic": [[1, 399], [700, 500]]}
    values |= {"dropped_by_source": [100, 12], "dropped_by_place": [0] * 15 + [250]}
    run = Run("run", write(tmp_path, lambda _: values))
    assert run.drops.by_expert == pytest.approx([0, 0.1] * 4)
    assert run.drops.by_source == pytest.approx([0.25, 0.01])
    assert run.drops.by_place == pytest.approx([0] * 15 + [0.5])
    assert run.frames[0].load[0] == pytest.approx([0.5, 1.5] * 4)


def test_a_resume_under_another_layout_continues_the_curves(tmp_path):
    write(tmp_path, lambda step: {"loss": 1, "drop_rate": 0.1, "dropped_by_source": 4000})
    later = {"loss": 2, "drop_rate": 0.1, "dropped_by_source": 80}
    run = Run("run", write(tmp_path, lambda step: later, range(160, 301, 10), layers(ranks=4)))
    assert run.curves["loss"].tolist() == [1] * 15 + [2] * 15
    assert run.drops.by_source == pytest.approx([0.01] * 4)
    restarted = write(tmp_path, steps=[10, 20], shape=layers(ranks=4))
    assert Run("run", restarted).steps.tolist() == [10, 20]


def test_an_abandoned_start_is_not_spliced_in(tmp_path):
    write(tmp_path, lambda step: {"loss": 9}, range(10, 101, 10))
    write(tmp_path, lambda step: {"loss": 1}, range(10, 51, 10))
    run = Run("run", write(tmp_path, lambda step: {"loss": 2}, [60], layers(ranks=4)))
    assert run.curves["loss"].tolist() == [1] * 5 + [2]


def test_a_sum_over_too_many_intervals_is_estimated_evenly(tmp_path):
    history = History(write(tmp_path, lambda step: {"requested": step}))
    assert (history.total("requested", range(20)) == 2100).all() and not history.thinned
    four_rows = 4.5 * 3 * 8 * 8 / MOST_BYTES
    assert (history.total("requested", range(20), four_rows) == 2100).all() and history.thinned
