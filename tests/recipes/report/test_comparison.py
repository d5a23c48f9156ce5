"""Runs are named by what sets them apart."""

import json

import pytest

from moe_plugin import ConfigError
from moe_plugin_recipes.evaluation.results import Evaluation, Measurement, layer_metrics, read_evaluation
from moe_plugin_recipes.loading import load_recipe, recipe_yaml
from moe_plugin_recipes.report.comparison import incomparable, read_entries
from moe_plugin_recipes.report.held_out import favourites
from moe_plugin_recipes.report.page import page
from moe_plugin_recipes.report.verdict import judge


def run(folder, *overrides, losses=(2.5,)):
    folder.mkdir()
    (folder / "recipe.yaml").write_text(recipe_yaml(load_recipe("olmo-tiny", [f"run_dir={folder}", *overrides])))
    rows = [json.dumps({"step": step, "val_loss": loss}) + "\n" for step, loss in enumerate(losses, 1)]
    (folder / "metrics.jsonl").write_text("".join(rows))
    return str(folder)


def test_runs_are_named_by_the_settings_that_differ(tmp_path):
    entries = read_entries([run(tmp_path / "a", "log.every=1"), run(tmp_path / "b", "moe.balance.coeff=0.1")])
    assert [entry.label for entry in entries] == ["moe.balance.coeff=0.01 (a)", "moe.balance.coeff=0.1 (b)"]
    assert incomparable(entries) == []


def test_a_lone_run_keeps_its_name_and_gives_its_very_last_held_out_loss(tmp_path):
    (entry,) = read_entries([run(tmp_path / "a", losses=range(1000, 0, -1))])
    assert (entry.label, entry.held_out) == ("a", (1000, 1))


def test_a_key_that_an_earlier_release_did_not_write_is_no_difference(tmp_path):
    folders = [run(tmp_path / "old"), run(tmp_path / "new")]
    (tmp_path / "old/recipe.yaml").write_text(
        (tmp_path / "old/recipe.yaml").read_text().replace("  format: auto\n", "")
    )
    assert [entry.label for entry in read_entries(folders)] == ["old", "new"]


def test_the_page_warns_of_other_data_and_keeps_settings_as_text(tmp_path):
    entries = read_entries([run(tmp_path / "a"), run(tmp_path / "b", "data.path=<script>", losses=(3.25,))])
    text = page(entries, [judge(entry.routing) for entry in entries])
    assert "The runs differ in data.path" in text and "<td>3.250</td>" in text
    assert "data.path=&lt;script&gt;" in text and "<script>" not in text


def test_each_paths_favourite_expert_is_the_one_that_the_others_use_least():
    counts = {"web": ([50, 50, 0], [60, 20, 20]), "code": ([50, 10, 40], [60, 30, 10])}
    paths = tuple(Measurement(name, 100, 1, {"first": x, "second": y}) for name, (x, y) in counts.items())
    assert favourites(Evaluation("weights", paths[0], paths)) == [
        "first expert 1: 50% of routes, 10% elsewhere",
        "first expert 2: 40% of routes, 0% elsewhere",
    ]


def test_a_layers_metrics_on_half_its_experts():
    expected = {"imbalance": 2, "cv": 1, "entropy_deficit": 0.5, "starved_experts": 2, "dead_experts": 2}
    assert layer_metrics([7, 0, 7, 0]) == pytest.approx(expected)


@pytest.mark.parametrize(("text", "cause"), [('{"version": 1', "not an evaluation"), ('{"version": 2}', "upgrade")])
def test_a_broken_evaluation_is_named(tmp_path, text, cause):
    (tmp_path / "evaluation.json").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_evaluation(tmp_path)
