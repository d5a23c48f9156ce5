"""From a dense model and a Parquet file to a model that generates, by the manual's commands."""

import contextlib
import io
import json
import shutil
from pathlib import Path

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers

from integration.convert.logits import SHORT, TOKENS, train_and_probe
from integration.ranks import run_ranks
from integration.recipes.runs import train, train_here
from moe_plugin.diagnostics import read_routing
from tests.compare import relative_error
from tests.recipes.convert.models import convert, load, save, tiny_model

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def command(root, name, overrides):
    if not (corpus := root / "corpus.parquet").exists():
        paragraphs = (Path(__file__).parents[2] / "LICENSE").read_text().split("\n\n")
        pyarrow.parquet.write_table(pyarrow.table({"text": [" ".join(text.split()) for text in paragraphs]}), corpus)
    paths = [f"data.path={corpus}", f"data.cache_dir={root / 'cache'}", f"run_dir={root / name}"]
    return ["train", str(root / "moe" / "recipe.yaml"), *paths, *SHORT.split(), *overrides.split()]


def evaluations(root):
    """The loss on the corpus of the import, and of the run."""
    data = [f"data.validation_path={root / 'corpus.parquet'}", f"data.path={root / 'corpus.parquet'}"]
    small = "model.sequence_length=64 train.global_batch=2 train.micro_batch=2 train.validation_batches=2"
    options = [*data, f"data.cache_dir={root / 'cache'}", *small.split(), "train.precision=fp32", "--json"]
    losses = []
    for name in ("moe", "run"):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            train_here(["eval", str(root / name), *options, "parallel.accelerator=cpu"])
        losses.append(json.loads(printed.getvalue())["loss"])
    return losses


@torch.no_grad()
def largest_gap(logits, model):
    theirs = model(TOKENS[:, :-1]).logits
    return (logits[..., : theirs.shape[-1]] - theirs).abs().max().item()


def imbalance(run):
    """The busiest expert's routes over the mean, in the last third of the run, averaged over layers."""
    requested = torch.tensor(read_routing(run / "routing")["requested"], dtype=torch.float64)
    loads = requested[-len(requested) // 3 :].sum(0).reshape(-1, requested.shape[-1])
    return (loads.amax(1) / loads.mean(1)).mean().item()


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    root = tmp_path_factory.mktemp("twin")
    options = ("--experts", 8, "--top-k", 2, "--shared-width", 16)
    assert convert("upcycle", save(tiny_model("llama"), root / "dense"), root / "moe", *options) == 0
    ((before, after, _),) = train_and_probe(1, [command(root, "run", "train.steps=6 train.lr=1e-2")])
    assert convert("export", root / "run", root / "out") == 0
    return root, before, after


def test_training_starts_from_the_dense_models_logits(twin):
    root, before, _ = twin
    assert largest_gap(before, load(root / "dense")) < 1e-4


def test_the_export_has_the_trained_logits(twin):
    root, _, after = twin
    assert largest_gap(after, load(root / "out")) < 1e-4 < 1 < largest_gap(after, load(root / "dense"))


def test_training_lowers_the_loss_that_eval_gives(twin):
    ((before, after),) = run_ranks(1, evaluations, twin[0])
    assert after < before - 0.5


def test_a_run_that_moved_with_its_import_exports_with_its_tokenizer(twin, tmp_path):
    root, _, _ = twin
    run = shutil.copytree(root / "run", shutil.copytree(root / "moe", tmp_path / "moved") / "run")
    stored = (run / "recipe.yaml").read_text().replace(str(root / "run"), str(root / "moe" / "run"))
    (run / "recipe.yaml").write_text(stored.replace(str(root / "moe"), str(tmp_path / "former")))
    assert convert("export", run, tmp_path / "out") == 0
    assert (tmp_path / "out" / "tokenizer.json").read_bytes() == (root / "out" / "tokenizer.json").read_bytes()


def test_the_copies_part(twin):
    for layer in load(twin[0] / "out").model.layers:
        experts, router = layer.mlp.experts.gate_up_proj, layer.mlp.gate.weight
        assert all(relative_error(experts[copy], experts[copy % 2]) > 0.05 for copy in range(2, 8))
        assert all(relative_error(router[first], router[first + 1]) > 0.05 for first in range(0, 8, 2))


@pytest.mark.slow
def test_upcycling_a_trained_model_stays_balanced(tmp_path):
    """On the default corpus, against the same run without the load-balancing loss."""
    common = "model.sequence_length=64 train.global_batch=8 train.micro_batch=8 train.steps=120 train.validate_every=0"
    common = [*f"{SHORT} {common} train.validation_batches=4".split(), f"data.cache_dir={tmp_path / 'cache'}"]
    shape = ["model.layers=2", "model.dense_layers=2", "model.hidden_size=64", "model.dense_width=128"]
    train(1, ["train", "olmo-tiny", *common, *shape, f"run_dir={tmp_path / 'first'}"])
    assert convert("export", tmp_path / "first", tmp_path / "dense") == 0
    assert convert("upcycle", tmp_path / "dense", tmp_path / "moe", "--experts", 8, "--top-k", 2) == 0
    go_on = ["train", str(tmp_path / "moe" / "recipe.yaml"), *common, "train.lr=1e-3", "monitor.enabled=true"]
    train(1, [*go_on, f"run_dir={tmp_path / 'on'}"], [*go_on, f"run_dir={tmp_path / 'off'}", "moe.balance.coeff=0"])
    balanced, unbalanced = (imbalance(tmp_path / name) for name in ("on", "off"))
    print(f"The busiest expert over the mean: {balanced:.2f}, and {unbalanced:.2f} without the loss")
    assert balanced < 1.5 < unbalanced


@pytest.mark.slow
def test_smollm2(tmp_path):
    dense = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    assert convert("upcycle", dense, tmp_path / "moe", "--experts", 4, "--top-k", 2) == 0
    overrides = "train.precision=fp32 train.lr=1e-5 train.steps=4 train.global_batch=2 model.sequence_length=64"
    ((before, after, _),) = train_and_probe(1, [command(tmp_path, "run", overrides)])
    assert convert("export", tmp_path / "run", tmp_path / "out") == 0
    (losses,) = run_ranks(1, evaluations, tmp_path)
    assert losses[1] < losses[0] < 4
    model = load(tmp_path / "out")
    gaps = largest_gap(before, load(dense).float()), largest_gap(after, model)
    tokenizer, original = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "out", dense))
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt, expected = (
        t.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for t in (tokenizer, original)
    )
    assert torch.equal(prompt.input_ids, expected.input_ids)
    answer = model.generate(**prompt, max_new_tokens=40, do_sample=False)[0, prompt.input_ids.shape[1] :]
    print(f"Gaps in the logits: {gaps}. Losses: {losses}. Answer: {tokenizer.decode(answer)}")
    assert max(gaps) < 1e-4
    assert "Paris" in tokenizer.decode(answer) and answer[-1] == tokenizer.eos_token_id
