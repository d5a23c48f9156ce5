"""The manual's examples run, and its links lead somewhere. Synopses and cluster scripts stand in `text` blocks."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import yaml

from integration.ranks import run_ranks
from integration.recipes.runs import SMALL, as_torchrun, train_here
from moe_plugin.megatron.compat.versions import has_trainer
from moe_plugin_recipes.loading import load_recipe

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return [textwrap.dedent(body) for kind, body in FENCE.findall(PAGES[page].read_text()) if kind == language]


def pages_with(language):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, language)])


def prose(path):
    return FENCE.sub("", path.read_text())


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_exist_and_every_block_is_of_a_known_kind(page):
    for file, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], file
    kinds = {kind for kind, _ in FENCE.findall(PAGES[page].read_text())}
    assert kinds <= {"python", "sh", "yaml", "toml", "text", "console"}
    assert page in ("README.md", "index.md") or f"({PAGES[page].relative_to(ROOT)})" in PAGES["README.md"].read_text()


@pages_with("yaml")
def test_recipe_fragments_load(page):
    for block in blocks(page, "yaml"):
        sections = yaml.safe_load(block)
        overrides = [f"{name}.{key}={value}" for name, section in sections.items() for key, value in section.items()]
        assert load_recipe("olmo-tiny", overrides) != load_recipe("olmo-tiny")


def make_files(folder):
    from tests.recipes.convert.models import save, tiny_model

    os.chdir(folder)
    shutil.copy(ROOT / "recipes/moe_plugin_recipes/shipped/olmo-tiny.yaml", "my.yaml")
    Path("books").mkdir()
    for name in ("corpus.txt", "books/licence.txt"):
        shutil.copy(ROOT / "LICENSE", name)
    save(tiny_model("llama"), Path("models/dense"))
    save(tiny_model("qwen3_moe"), Path("models/moe"))
    for name in ("my", "gentler"):
        train_here(["train", "my.yaml", *SMALL.split(), f"run_dir=runs/{name}", "train.checkpoint_every=2"])


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    run_ranks(1, make_files, folder)
    return folder


@pytest.fixture
def folder(readers_files, tmp_path):
    """What the examples take the reader to have."""
    return shutil.copytree(readers_files, tmp_path / "reader")


def run_python(page, folder):
    from megatron.core import parallel_state

    from integration.megatron.models import block_spec, gpt, megatron_config, start
    from moe_plugin import MoE, MoEConfig

    os.chdir(folder)
    as_torchrun()
    start()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel()  # With Megatron's defaults, as a reader has them.
    config, tokens = megatron_config(), torch.randint(256, (16, 32))
    names = {
        "config": config,
        "spec": block_spec(config),
        "build_gpt": lambda: gpt(config)[0],
        "model": MoE(MoEConfig(64, 32, 8, 2)),
        "loader": torch.utils.data.DataLoader([{"tokens": row, "labels": row.roll(-1)} for row in tokens], 4),
    }
    for number, block in enumerate(blocks(page, "python"), 1):
        exec(compile(block, f"{page}, example {number}", "exec"), names)
    if "model_provider" in names:
        names["model_provider"]()


@pages_with("python")
def test_python_examples_run(page, folder):
    if page == "megatron.md" and not has_trainer():
        pytest.skip("this page is about Megatron-Core 0.21")
    run_ranks(1, run_python, page, folder)


def run_command(arguments, folder):
    os.chdir(folder)
    train_here(arguments)


def shrunk(arguments):
    """Seconds of training in place of minutes. An imported recipe keeps its model's shape."""
    own = not arguments[1].endswith("/recipe.yaml")
    small = [setting for setting in SMALL.split() if own or setting.startswith(("train.", "log.", "parallel."))]
    keys = {setting.partition("=")[0] for setting in small}
    return [argument for argument in arguments if argument.partition("=")[0] not in keys] + small


@pages_with("sh")
def test_commands_run(page, folder):
    from moe_plugin_recipes.cli import _parser

    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        words = shlex.split(line.removeprefix("/usr/bin/time -v "), comments=True)
        if words[0] == "make":
            subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, check=True, capture_output=True)
        elif words[0] == "python":
            subprocess.run([sys.executable, *words[1:]], cwd=folder, check=True)
        elif words[0] != "pip":  # test_install.py installs.
            arguments = words[words.index("moe-plugin" if "moe-plugin" in words else "moe_plugin_recipes") + 1 :]
            if arguments[0] in ("bench", "study", "tune") or (arguments[0] == "launch" and not has_trainer()):
                # These take minutes, or need a newer Megatron, so only their flags are checked here.
                assert _parser().parse_known_args(arguments)[1] == []
                continue
            if arguments[0] == "plan":  # It sizes another job, so it must not run as a rank of this one.
                subprocess.run([sys.executable, "-m", "moe_plugin_recipes", *arguments], cwd=folder, check=True)
                continue
            ranks = re.search(r"parallel\.devices=(\d+)", line)
            arguments = shrunk(arguments) if arguments[0] == "train" else arguments
            run_ranks(int(ranks[1]) if ranks else 1, run_command, arguments, folder)
