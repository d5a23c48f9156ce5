"""Bad input gets one line on stderr, with the key and the fix, before anything is written."""

import subprocess
import sys

import pytest

from moe_plugin_recipes.cli import main
from moe_plugin_recipes.loading import load_recipe
from moe_plugin_recipes.training.folder import RunFolder


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").touch()


def refusal(capsys, *arguments):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("moe.topk=2", "Did you mean moe.top_k?"),
        ("trian.steps=2", "Did you mean train"),
        ("moe.balance.coef=2", "Did you mean moe.balance.coeff?"),
        ("steps=2", "Did you mean train.steps?"),
        ("train.num_experts=2", "Did you mean moe.num_experts?"),
        ("train.steps", "write key=value"),
        ("train.steps=many", "train.steps='many' must be a whole number"),
        ("train.steps=[1", "train.steps='[1' cannot be read"),
        ("train.steps=0", "train.steps=0 is out of range"),
        ("train.decay_fraction=0.1", "train.decay_fraction=0.1 needs train.decay=wsd"),
        ("train.decay=WSD train.warmup_fraction=0.9", "overlap; lower it or train.decay_fraction"),
        ("train.lr=.nan", "train.lr=nan must be a finite number"),
        ("train=3", "train=3 must be a mapping"),
        ("--import json train.steps=0", "train.steps=0 is out of range"),
        ("--steps=1", "unrecognized arguments"),
        ("moe.top_k=9", "moe.top_k=9 exceeds num_experts=8"),
        ("moe.top_k=1", "set moe.normalize=false"),
        ("moe.num_experts=1000000", "between 1 and 4096"),
        ("moe.score=relu", "sigmoid, softmax, sqrtsoftplus, topk_softmax"),
        ("moe.hash_vocab_size=256", "moe.hash_vocab_size=256 needs token ids"),
        ("moe.preset=gpt_oss", "needs moe.shared_width=0"),
        ("moe.preset=kimi_k3", "needs moe.latent_size"),
        ("moe.merge=olmoo", "Did you mean olmo?"),
        ("moe.balance.coeff=-1", "moe.balance.coeff=-1.0 is out of range"),
        ("moe.hidden_size=8", "follows model.hidden_size"),
        ("moe.capacity.max_tokens=8", "moe.capacity.max_tokens=8 is below"),
        ("moe.dispatcher=local parallel.expert=2 parallel.devices=2", "moe.dispatcher=local needs"),
        ("data.format=csv", "error: data.format='csv': is not a format that can be read. Choose from auto"),
        ("data.path=nowhere", "data.path='nowhere'"),
        ("data.path=empty.txt", "data.path='empty.txt'"),
        ("parallel.expert=2", "parallel.devices=1 must be a multiple of parallel.expert=2; set it to 2"),
        ("parallel.devices=3 parallel.expert=3", "moe.num_experts=8 must be a multiple of parallel.expert=3"),
        ("parallel.devices=3", "train.global_batch=16 must be a multiple of train.micro_batch=4 × data replicas=3"),
        ("parallel.devices=3 parallel.pipeline=3", "model.layers=4 must be"),
        ("parallel.nodes=2", "needs a launcher"),
        ("parallel.devices=2 parallel.context=2 parallel.accelerator=cpu", "parallel.context=2 needs a GPU"),
        ("moe.experts=transformer_engine parallel.accelerator=cpu", "moe.experts=transformer_engine needs"),
        ("train.init_from=nowhere", "train.init_from='nowhere' holds no checkpoint"),
        ("log.loggers=[{name:CSVLoger}]", "log.loggers[0]"),
        ("run_dir=empty.txt/run", "run_dir='empty.txt/run' cannot be written"),
    ],
)
def test_a_bad_setting(overrides, expected, capsys, tmp_path):
    assert expected in refusal(capsys, "train", "olmo-tiny", *overrides.split())
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]


def test_a_bad_command(capsys):
    assert "Did you mean olmo-tiny?" in refusal(capsys, "train", "olmo-tinny")
    assert "add data.path=" in refusal(capsys, "train", "olmo-cluster")
    assert "--help" in refusal(capsys, "trian")
    assert "Did you mean CSVLogger?" in refusal(capsys, "train", "olmo-tiny", "log.loggers=[{name: CSVLoger}]")


def test_a_run_folder_serves_one_job_and_spares_the_users_files(capsys, tmp_path):
    with RunFolder("run").claimed():
        assert "in use by another job" in refusal(capsys, "train", "olmo-tiny", "run_dir=run")
    (tmp_path / "recipe.yaml").write_text("mine")
    assert "of your own" in refusal(capsys, "train", "olmo-tiny", "run_dir=.")
    assert (tmp_path / "recipe.yaml").read_text() == "mine"


def test_a_run_that_has_lost_its_checkpoints_keeps_its_log(capsys):
    folder, recipe = RunFolder("run"), load_recipe("olmo-tiny")
    with folder.claimed():
        folder.begin(recipe, 0)
        folder.append(1, {"loss": 1.5})
        folder.checkpoint(1).mkdir()
        folder.mark_saved()
    folder.checkpoint(1).rename(folder.checkpoint(1).with_name("step-1"))
    assert "has lost its checkpoints" in refusal(capsys, "train", "olmo-tiny", "run_dir=run")
    assert folder.metrics.read_text() == '{"step": 1, "loss": 1.5}\n'
    folder.metrics.unlink()
    for _ in range(2):  # Afresh, and again after a kill before the first checkpoint.
        with folder.claimed():
            folder.begin(recipe, 0)
            folder.append(1, {"loss": 2.5})


def test_checkpoints_that_cannot_be_listed_are_not_taken_for_none(capsys, tmp_path):
    (tmp_path / "checkpoints").symlink_to("checkpoints")
    assert "checkpoints' cannot be read" in refusal(capsys, "train", "olmo-tiny", "run_dir=.")


@pytest.mark.parametrize("key", ["resume_from", "init_from"])
def test_going_back_within_a_run_folder_is_refused_rather_than_ignored(key, capsys):
    for step in (1, 2):
        RunFolder("run").checkpoint(step).mkdir(parents=True)
    back = f"train.{key}=run/checkpoints/step-00000001"
    assert "choose a new run_dir to go back" in refusal(capsys, "train", "olmo-tiny", "run_dir=run", back)


def test_the_log_loses_only_the_steps_that_will_run_again(tmp_path):
    folder = RunFolder(str(tmp_path))
    for step in (1, 2, 3):
        folder.append(step, {"loss": 1.5, "grad_norm": float("nan")})
    folder.metrics.write_text("\n" + folder.metrics.read_text())
    folder.begin(load_recipe("olmo-tiny"), 2)
    assert folder.metrics.read_text().splitlines()[1:] == [
        f'{{"step": {n}, "loss": 1.5, "grad_norm": null}}' for n in (1, 2)
    ]


def test_help_and_recipe_errors_do_not_wait_for_pytorch():
    script = (
        "import sys; from moe_plugin_recipes.cli import main\n"
        "assert main(['train', 'olmo-tiny', 'moe.top_k=99']) == main(['train', 'olmo-tiny', 'data.path=no']) == 2\n"
        "assert not {'torch', 'megatron', 'lightning'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
