"""`moe-plugin eval`, a dense baseline, the warm-up, stable, decay schedule, and the report that compares them."""

import contextlib
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from integration.ranks import run_ranks
from integration.recipes.runs import as_torchrun, assert_same_curve, command, metrics, train_here
from moe_plugin_recipes.cli import main
from moe_plugin_recipes.data import DataConfig, open_corpus

STORED = Path(__file__).parents[1] / "release/stored/v1"
DATA = "data.path=[letters,digits] model.sequence_length=16 train.global_batch=4"
MOE = f"{DATA} moe.bias.rate=0.05 train.lr=0.02 train.checkpoint_every=2 train.validate_every=2"
DENSE = f"{DATA} model.dense_layers=2 train.steps=10 train.decay=wsd train.warmup_fraction=0.2 train.decay_fraction=0.4"


def evaluate(arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        train_here(["eval", *arguments.split(), "--json"])
    return json.loads(stdout.getvalue() or "null")


def warnings_of(arguments):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        evaluate(arguments)
    return stderr.getvalue()


def refusal(arguments):
    as_torchrun()
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert main(["eval", *arguments.split()]) == 2
    return stderr.getvalue()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def on_one_rank(root):
    os.chdir(root)
    generator = np.random.default_rng(0)
    for name, symbols in {"letters": "abcdefgh ", "digits": "0123456789"}.items():
        Path(name).write_text("".join(generator.choice(list(symbols), 8000)))
    train_here(command("moe", MOE), command("dense", DENSE))
    shutil.copytree("moe/checkpoints/step-00000002", "moved")
    before = contents("moe")
    results = {
        "warnings": [warnings_of(f"moved --recipe moe/recipe.yaml model.sequence_length={n}") for n in (16, 8)],
        "checkpoint": evaluate("moved --recipe moe/recipe.yaml"),
        "digits": evaluate("moe data.path=digits"),
        "run": evaluate("moe"),
        "dense": evaluate("dense"),
        "refusals": [refusal(x) for x in ("moved", "nowhere", "moe moe.top_k=3", "moe train.validation_batches=0")],
    }
    return results | {"changed": [str(path) for path, data in contents("moe").items() if before.get(path) != data]}


def on_several_ranks(root, layouts):
    os.chdir(root)
    return [evaluate(f"moved --recipe moe/recipe.yaml {layout}") for layout in layouts]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("evaluation")


@pytest.fixture(scope="module")
def results(root):
    return run_ranks(1, on_one_rank, root)[0]


@pytest.mark.parametrize(("case", "run", "step"), [("run", "moe", 4), ("checkpoint", "moe", 2), ("dense", "dense", 10)])
def test_the_loss_is_the_one_that_training_logged(root, results, case, run, step):
    assert results[case]["loss"] == pytest.approx(metrics(root / run)[step - 1]["val_loss"], rel=1e-6)


def test_each_path_is_measured_alone(results):
    letters, digits = results["run"]["paths"]
    assert (letters["data"], digits["data"], results["digits"]["paths"]) == ("letters", "digits", [])
    assert (digits["loss"], digits["layers"]) == (results["digits"]["loss"], results["digits"]["layers"])
    assert letters["layers"] != digits["layers"]


def test_a_held_out_part_that_is_not_the_runs_gets_a_warning(results):
    assert ["text that it trained on" in said for said in results["warnings"]] == [False, True]


def test_the_run_is_left_as_it_was_apart_from_the_results(results):
    assert results["changed"] == ["moe/evaluation.json"]


def test_what_cannot_be_evaluated_is_refused_with_the_fix(results):
    expected = ("--recipe", "holds no checkpoint", "moe.top_k=3 differs from the 2", "add train.validation_batches=8")
    assert all(fix in error for fix, error in zip(expected, results["refusals"], strict=True)), results["refusals"]


@pytest.mark.parametrize(
    ("world", "layouts"),
    [
        (2, ["parallel.expert=2", "parallel.pipeline=2", "parallel.tensor=2"]),
        pytest.param(4, ["parallel.pipeline=2 parallel.tensor=2 parallel.expert_tensor=2"], marks=pytest.mark.slow),
    ],
)
def test_every_layout_gives_the_same_loss_and_routes(root, results, world, layouts):
    found, *others = run_ranks(world, on_several_ranks, root, layouts)
    assert others == [[None] * len(layouts)] * (world - 1), "only rank 0 prints"
    for layout, result in zip(layouts, found, strict=True):
        assert result["loss"] == pytest.approx(results["checkpoint"]["loss"], rel=1e-5), layout
        assert result["layers"] == results["checkpoint"]["layers"], layout


def import_and_reference(root):
    from transformers import AutoModelForCausalLM

    from tests.recipes.convert.models import save, tiny_model

    os.chdir(root)
    save(tiny_model("qwen3_moe"), Path("model"))
    train_here(["convert", "import", "model", "import"])
    data = f"data.validation_path={STORED / 'text.txt'} model.sequence_length=16 parallel.accelerator=cpu"
    found = evaluate(f"import {data} train.global_batch=4 train.micro_batch=2 train.validation_batches=2")
    config = DataConfig(validation_path=str(STORED / "text.txt"), tokenizer="import/tokenizer")
    tokens = torch.from_numpy(np.stack(list(open_corpus(config, 16, training=False).validation(8))))
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    output = model(tokens[:, :-1], output_router_logits=True)
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), tokens[:, 1:].flatten())
    chosen = [logits.topk(model.config.num_experts_per_tok).indices.flatten() for logits in output.router_logits]
    return found, loss.item(), [experts.bincount(minlength=model.config.num_experts).tolist() for experts in chosen]


def test_an_import_has_the_loss_and_the_routes_that_transformers_gives(tmp_path):
    ((found, loss, counts),) = run_ranks(1, import_and_reference, tmp_path)
    assert found["loss"] == pytest.approx(loss, rel=1e-5)
    assert [layer["requested"] for layer in found["layers"].values()] == counts
    assert [layer["imbalance"] for layer in found["layers"].values()] == [max(c) / np.mean(c) for c in counts]


def test_the_rate_warms_up_stays_and_decays(root, results):
    expected = [0.5, 1, 1, 1, 1, 1, 0.775, 0.55, 0.325, 0.1]
    assert [row["lr"] / 4e-3 for row in metrics(root / "dense")] == pytest.approx(expected)


def test_a_dense_baseline_learns_and_has_no_routing(root, results):
    log = metrics(root / "dense")
    assert log[-1]["loss"] < log[0]["loss"] - 0.5 and "imbalance" not in log[-1]
    assert not (root / "dense/routing").exists() and results["dense"]["layers"] == {}


def train_in(root, arguments):
    os.chdir(root)
    train_here(arguments)


@pytest.mark.slow
def test_a_dense_baseline_keeps_the_layout_of_its_recipe(root, results):
    run_ranks(2, train_in, root, command("dense-on-two", f"{DENSE} parallel.expert=2"))
    assert_same_curve(metrics(root / "dense-on-two"), metrics(root / "dense"))


def test_the_report_compares_a_run_with_its_baseline_and_shows_the_evaluation(root, results, capsys):
    assert main(["report", str(root / "dense"), str(root / "moe"), "--json"]) == 0
    dense, moe = json.loads(capsys.readouterr().out)["runs"]
    assert (dense["status"], dense["settings"]["model.dense_layers"]) == ("no_routing", 2)
    assert moe["held_out_loss"] == metrics(root / "moe")[-1]["val_loss"]
    page = (root / "dense/report.html").read_text()
    assert all(f"{path['loss']:.3f}" in page for path in results["run"]["paths"]) and "serve that path most" in page
