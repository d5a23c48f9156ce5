"""Recipes as people write and save them."""

import hashlib
import json
from pathlib import Path

import pytest

from moe_plugin import BalanceLoss, ConfigError, Scales
from moe_plugin_recipes.loading import MAX_RECIPE_BYTES, load_recipe, recipe_yaml, shipped_recipes

RECIPE = """\
run_dir: out
moe:
  num_experts: 8
  top_k: 2
  expert_width: ${model.hidden_size}
  score: sigmoid
  balance:
    coeff: 0.001
model:
  hidden_size: 64
"""


def load(tmp_path, content, *overrides):
    path = tmp_path / "mon récit.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(str(path), overrides)


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_resolved_recipe_loads_as_the_same_recipe(name, tmp_path):
    layout = ["parallel.devices=8"] if name == "olmo-cluster" else []
    odd = ["data.path=1e3", "data.tokenizer=bytes", r"run_dir=a \${b}: c", "moe.bias.rate=[[0,1e-3],[9,0]]"]
    recipe = load_recipe(name, [*odd, *layout])
    assert (recipe.data.path, recipe.run_dir) == ("1e3", "a ${b}: c")
    assert load(tmp_path, recipe_yaml(recipe)) == recipe


def test_the_cluster_recipe_has_section_21s_layer():
    moe = load_recipe("olmo-cluster", ["data.path=x", "data.tokenizer=y", "parallel.devices=8"]).moe
    assert (moe.hidden_size, moe.expert_width, moe.shared_width, moe.num_experts, moe.top_k) == (
        2560,
        2560,
        1280,
        48,
        4,
    )


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + RECIPE,
        RECIPE.replace("\n", "\r\n"),
        "\n\n---\n" + RECIPE.replace("\n", "\n\n") + "train:\n",
        RECIPE.replace("0.001", "1e-3"),
        RECIPE.replace("sigmoid", "Sigmoid"),
        RECIPE.replace("8", "8.0"),
        "\ufeff" + RECIPE.replace("0.001", "1E-3  # à peu près").replace("\n", " \r\n").rstrip(),
        RECIPE.replace("  score", "  merge: OLMO\n  dispatcher: Auto\n  capacity: {policy: Dropless}\n  score")
        + "  recompute: None\ntrain: {precision: FP32}\ndata: {tokenizer: Bytes}\n",
    ],
    ids=["bom", "crlf", "blank-lines", "exponent", "case", "whole-float", "windows", "case-everywhere"],
)
def test_another_way_of_saving_gives_the_same_recipe(saved, tmp_path):
    recipe = load(tmp_path, saved)
    assert recipe == load(tmp_path, RECIPE)
    assert (recipe.moe.expert_width, recipe.moe.balance.coeff, recipe.moe.score) == (64, 0.001, "sigmoid")


def test_overrides_reach_lists_and_mappings():
    overrides = ["moe.merge.routed=2.5", "moe.balance.extra=[{scope: instance, coeff: 1e-4}]", "train.steps=1e3"]
    recipe = load_recipe("olmo-tiny", overrides)
    assert (recipe.moe.merge, recipe.train.steps) == (Scales(2.5, 1), 1000)
    assert recipe.moe.balance.extra == (BalanceLoss("instance", 1e-4),)
    assert load_recipe("deepseek-tiny", ["moe.merge=olmo"]).moe.scales == Scales(4, 1)


def test_keys_win_over_a_preset_and_overrides_over_the_file(tmp_path):
    text = RECIPE.replace("  score", "  preset: OLMoE\n  score")
    moe = load(tmp_path, text).moe
    assert (moe.score, moe.normalize, moe.scales) == ("sigmoid", False, Scales(1, 1))
    assert load(tmp_path, text, "moe.preset=null").moe == load(tmp_path, RECIPE).moe
    recipe = load_recipe("deepseek-tiny", ["moe.normalize=false", "moe.preset=mixtral"])
    moe = recipe.moe
    assert (moe.score, moe.num_groups, moe.bias.rate, moe.scales) == ("softmax", 1, 0, Scales(1, 1))
    assert (moe.normalize, moe.shared_width, moe.balance.coeff) == (False, 48, 1e-4)
    assert load(tmp_path, recipe_yaml(recipe)) == recipe


@pytest.mark.parametrize("earlier", ["deepseek_v4", "kimi_k3", "nemotron_3", "gpt_oss"])
def test_a_preset_over_a_saved_recipe_keeps_nothing_of_the_earlier_one(tmp_path, earlier):
    def fresh(name):
        return load_recipe("olmo-tiny", ["moe.shared_width=0", "moe.latent_size=8", f"moe.preset={name}"])

    for later in ("glm", "deepseek_v4"):
        assert load(tmp_path, recipe_yaml(fresh(earlier)), f"moe.preset={later}").moe == fresh(later).moe


def test_a_preset_keeps_the_files_own_activation(tmp_path):
    saved = recipe_yaml(load_recipe("olmo-tiny", ["moe.activation=squared_relu"]))
    assert load(tmp_path, saved, "moe.preset=mixtral").moe.activation == "squared_relu"


def test_each_command_has_a_folder_of_its_own():
    commands = (
        [],
        ["train.steps=5"],
        ["train.steps=6"],
        ["train.steps=6", "train.steps=5"],
        ["train.steps=5", "train.steps=6"],
    )
    folders = [load_recipe("olmo-tiny", command).run_dir for command in commands]
    assert folders[0] == "runs/olmo-tiny"
    assert len(set(folders)) == len(folders)
    assert load_recipe("olmo-tiny", commands[1]).run_dir == folders[1]


def test_recipes_of_the_same_name_never_share_a_folder(tmp_path, monkeypatch):
    names = ["my.yaml", "my.yml", "a/my.yaml", "b/my.yaml", "../my.yaml", "olmo-tiny.yaml"]
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for file in map(Path, names):
        file.parent.mkdir(exist_ok=True)
        file.write_text(RECIPE.replace("run_dir: out", ""))
    folders = [load_recipe(name).run_dir for name in (*names, "olmo-tiny")]
    assert (folders[0], len(set(folders))) == ("runs/my", len(folders))
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    (tmp_path / "link").symlink_to(moved)
    for prefix in ("./", f"{moved}/", f"{tmp_path}/link/"):
        assert [load_recipe(prefix + name).run_dir for name in names] == folders[:-1]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (RECIPE + "run_dir: other\n", "duplicate key run_dir, on line 11"),
        (RECIPE + "  hidden_size: 32\n", "duplicate key hidden_size, on line 11"),
        (RECIPE + "train: {lr: 1, lr: 2}\n", "duplicate key lr, on line 11"),
        (RECIPE.replace("  top_k", "\ttop_k"), r"récit\.yaml.* on line 4"),
        (RECIPE.replace("top_k: 2", "top_k 2"), "line 4"),
        (RECIPE.replace("top_k: 2", "top_k:\xa02"), "line 4.* no-break space"),
        (RECIPE.replace("sigmoid", '"sigmoid'), "line 6"),
        (RECIPE.replace("sigmoid", "sig\0moid"), "line 6"),
        ((RECIPE + "# réglé\n").encode("cp1252"), "not UTF-8"),
        (RECIPE.replace("8", "4097"), "moe.num_experts=4097 .* between 1 and 4096"),
        (RECIPE.replace("8", "128").replace("top_k: 2", "top_k: 65"), "moe.top_k=65 .* between 1 and 64"),
        (RECIPE + "  sequence_length: 2e7\n", "model.sequence_length=20000000 is out of range"),
        (
            RECIPE + "  sequence_length: 1e7\ntrain: {micro_batch: 128, global_batch: 128}\n",
            "limit of 2147483647 routes",
        ),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)), "over the limit"),
        ("a: &a [*a]\n", "over the limit"),
        (RECIPE.replace("score: sigmoid", "preset: qwen3"), "moe.preset='qwen3' is unknown. Did you mean qwen3_moe"),
        (RECIPE.encode("utf-16"), "not UTF-8"),
        ("", "no mapping"),
        ("- a\n", "no mapping"),
        ("#" * (MAX_RECIPE_BYTES + 1), "over the limit"),
        ("[" * 5000, "not valid YAML"),
        (RECIPE + "version: 2\n", "upgrade moe-plugin"),
        (RECIPE.replace("model.hidden_size", "model.width"), "moe.expert_width: "),
        (RECIPE.replace("  top_k: 2\n", ""), "moe.top_k has no default"),
        ("run_dir: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_broken_file_is_refused_with_its_cause(content, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        load(tmp_path, content)


def test_a_launcher_gives_the_ranks(monkeypatch):
    for name, value in {"SLURM_STEP_NUM_TASKS": "8", "SLURM_STEP_NUM_NODES": "2"}.items():
        monkeypatch.setenv(name, value)
    parallel = load_recipe("olmo-tiny", ["parallel.expert=8", "train.micro_batch=2"]).parallel
    assert (parallel.ranks_per_node, parallel.node_count, parallel.replicas) == (4, 2, 8)
    with pytest.raises(ConfigError, match=r"parallel\.devices=2 differs from the launcher's 4"):
        load_recipe("olmo-tiny", ["parallel.devices=2"])


@pytest.mark.parametrize(("written", "number"), [("010", 10), ("08", 8), ("+0_17", 17), ("00", 0), ("0x10", 16)])
def test_a_leading_zero_does_not_make_a_number_octal(written, number, tmp_path):
    typed = load_recipe("olmo-tiny", [f"train.seed={written}", f"moe.bias.rate=[[{written},0.010]]"])
    saved = load(tmp_path, f"\ufeff# é\r\n{RECIPE}train: {{seed: {written}, steps: 0100}}\ndata: {{path: '010'}}\n")
    assert (typed.train.seed, typed.moe.bias.rate) == (number, ((number, 0.01),))
    assert (saved.train.seed, saved.train.steps, saved.data.path) == (number, 100, "010")


def test_a_colon_does_not_make_a_number_sexagesimal():
    with pytest.raises(ConfigError, match=r"train\.steps='1:30' must be a whole number"):
        load_recipe("olmo-tiny", ["train.steps=1:30"])


def test_environment_variables_in_paths_are_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    text = RECIPE.replace("out", "$SCRATCH/run") + "data: {path: [$SCRATCH/a, b$], text_key: $SCRATCH}\n"
    recipe = load(tmp_path, text, "train.init_from=$SCRATCH/old")
    assert (recipe.run_dir, recipe.train.init_from) == ("/scratch/run", "/scratch/old")
    assert (recipe.data.path, recipe.data.text_key) == (("/scratch/a", "b$"), "$SCRATCH")


@pytest.mark.parametrize(
    ("path", "cause"),
    [("$SCRATCH/run", "uses $SCRATCH, which is not set"), ("${SCRATCH}/run", "${oc.env:NAME}"), ("~no-one/a", "home")],
)
def test_a_path_that_cannot_be_expanded_is_refused(path, cause, tmp_path, monkeypatch):
    monkeypatch.delenv("SCRATCH", raising=False)
    with pytest.raises(ConfigError) as caught:
        load(tmp_path, RECIPE.replace("out", path))
    assert "run_dir" in str(caught.value) and cause in str(caught.value)


def test_a_folder_that_really_has_a_dollar_in_its_name_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("$HOME/run").mkdir(parents=True)
    assert load_recipe("olmo-tiny", ["run_dir=$HOME/run"]).run_dir == "$HOME/run"


def folder_of(overrides):
    return load_recipe("olmo-tiny", overrides.split()).run_dir


def test_the_same_overrides_in_another_order_or_spelling_are_the_same_run():
    assert folder_of("train.steps=1000 train.lr=0.001 log.progress=false") == folder_of(
        "log.progress=False train.lr=1e-3 train.steps=1e3"
    )
    assert folder_of("moe.merge=olmo moe.merge.routed=2") != folder_of("moe.merge.routed=2 moe.merge=olmo")


def test_a_folder_that_the_first_release_named_is_found_in_any_order(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    typed = ["train.steps=5", "train.lr=1e-3", "data.path=a"]
    released = f"runs/olmo-tiny-{hashlib.sha256(json.dumps(typed).encode()).hexdigest()[:8]}"
    Path(released).mkdir(parents=True)
    assert folder_of(" ".join(typed)) == folder_of(" ".join(reversed(typed))) == released
