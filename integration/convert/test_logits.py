"""Import, train and export keep a model's logits, as transformers computes them."""

import json
import re
import shlex
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

from integration.convert.logits import (
    SHORT,
    TOKENS,
    refusal_of,
    train_and_probe,
    warnings_of,
    with_transformer_engines_keys,
    without_tf32,
)
from integration.ranks import run_ranks
from integration.recipes.runs import assert_same_curve, metrics
from moe_plugin.lightning.checkpoint import TRAINER_FILE
from moe_plugin.storage import CHECKSUMS
from moe_plugin_recipes.cli import main
from tests.compare import relative_error
from tests.recipes.convert.models import FIELDS, TEXT, load, save, tiny_model

OWN = "model.layers=2 model.hidden_size=32 moe.expert_width=24 moe.shared_width=12 model.init_std=0.2"
# Overrides of olmo-tiny, and the architecture that can represent each.
OWN_RUNS = {
    "": "qwen2_moe",
    "moe.merge=width_proportional moe.shared_gate=true model.dense_layers=1 moe.activation=geglu": "qwen2_moe",
    "moe.shared_width=0 moe.top_k=3 moe.score=topk_softmax moe.bias.frozen=true": "mixtral",
    "moe.shared_width=0 moe.normalize=false": "qwen2_moe",
    "moe.shared_width=0 model.qk_norm=true model.sliding_window=4 moe.experts=megatron": "qwen3_moe",
    "moe.bias.rate=0.01": "moe_plugin",
    "moe.score=sigmoid moe.bias.rate=0.01 moe.merge=width_proportional moe.normalize=false": "glm4_moe",
    "moe.score=topk_softmax moe.bias.rate=0.1 moe.num_groups=4 moe.group_top_k=2 moe.activation=squared_relu "
    "moe.shared_gate=true moe.normalize=false moe.merge=equal_branch_mass model.dense_layers=1 model.post_norm=true "
    "model.qk_norm=across_heads model.rope_fraction=0.5 model.sliding_window=4 model.qkv_bias=true": "moe_plugin",
    "model.latent_attention='{kv_lora_rank: 8, qk_nope_head_dim: 4, qk_rope_head_dim: 4, v_head_dim: 6, norm_eps: 1}' "
    "model.tie_embeddings=true": "moe_plugin",
    "model.dense_layers=2 model.qk_norm=true": "qwen3",
    "moe.score=sqrtsoftplus moe.bias.controller=quantile moe.activation=quick_geglu moe.activation_clamp=0.7 "
    "moe.activation_offset=1": "moe_plugin",
    "moe.preset=gpt_oss moe.shared_width=0 moe.latent_size=8 train.lr=0.03": "moe_plugin",
    "moe.preset=nemotron_3 moe.latent_size=8 moe.latent_norm=true moe.latent_norm_eps=0.1": "moe_plugin",
}
# Each keeps its routing, its attention and its merge, at a size that a test can train.
SHRUNK = "model.heads=4 model.kv_heads=2 train.precision=fp32 parallel.expert=1 data.tokenizer=bytes"
SHIPPED = {"deepseek-tiny": "glm4_moe", "olmo-small": "moe_plugin", "olmo-cluster": "moe_plugin"}
LAYOUTS = {
    2: [
        ("olmoe", "parallel.tensor=2 parallel.expert_tensor=2"),
        ("mixtral", "parallel.tensor=2 parallel.expert=2"),
        ("qwen3_moe", "parallel.pipeline=2 parallel.distributed_optimizer=true"),
        ("qwen2_moe", "parallel.tensor=2 moe.experts=megatron"),
        ("deepseek_v3", "parallel.tensor=2 parallel.expert=2"),
    ],
    4: [
        ("olmoe", "parallel.tensor=2 parallel.pipeline=2 parallel.expert=2 model.recompute=full"),
        ("qwen3_moe", "parallel.tensor=2 parallel.expert=4 parallel.distributed_optimizer=true"),
        ("mixtral", "parallel.pipeline=2 parallel.expert=2 moe.experts=megatron moe.dispatcher=megatron"),
        ("flex_olmo", "parallel.tensor=2 parallel.pipeline=2 model.recompute=moe"),
        ("glm4_moe", "parallel.tensor=2 parallel.pipeline=2 parallel.expert=2"),
        ("deepseek_v3", "parallel.pipeline=2 parallel.expert=2 model.recompute=selective"),
    ],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("mes modèles")
    (root / "text.txt").write_text(TEXT * 200, encoding="utf-8")
    for name in FIELDS:
        save(tiny_model(name), root / f"{name}-source", max_shard_size="30KB")
        assert main(["convert", "import", str(root / f"{name}-source"), str(root / name)]) == 0
    return root


def command(root, name, overrides=""):
    recipe = name if name in ("olmo-tiny", *SHIPPED) else str(root / name / "recipe.yaml")
    data = [f"data.path={root / 'text.txt'}", f"data.cache_dir={root / 'cache'}"]
    return ["train", recipe, *data, *SHORT.split(), "moe.balance.coeff=0", *shlex.split(overrides)]


@pytest.fixture(scope="module")
def alone(root):
    """Every run that needs one rank only, in one process."""
    commands = {name: command(root, name) for name in FIELDS}
    commands["bf16"] = [*command(root, "olmoe", "train.precision=bf16 train.lr=1e-4"), f"run_dir={root / 'bf16'}"]
    for index, overrides in enumerate(OWN_RUNS):
        commands[overrides] = [*command(root, "olmo-tiny", f"{OWN} {overrides}"), f"run_dir={root / str(index)}"]
    for name in SHIPPED:
        commands[name] = [*command(root, name, f"{OWN} {SHRUNK}"), f"run_dir={root / name}"]
    return dict(zip(commands, train_and_probe(1, list(commands.values())), strict=True))


@torch.no_grad()
def logits_of(folder):
    return load(folder)(TOKENS[:, :-1]).logits


def assert_same_logits(ours, folder):
    theirs = logits_of(folder)
    assert (ours[..., : theirs.shape[-1]] - theirs).abs().max() < 1e-4
    assert ours[..., theirs.shape[-1] :].isneginf().all()


def export(run, target, *options):
    assert main(["convert", "export", str(run), str(target), *options]) == 0
    return target


@pytest.mark.parametrize("name", FIELDS)
def test_an_import_gives_the_same_logits_and_loss(name, root, alone):
    before, _, loss = alone[name]
    assert_same_logits(before, root / f"{name}-source")
    theirs = F.cross_entropy(logits_of(root / f"{name}-source").flatten(0, 1), TOKENS[:, 1:].flatten())
    assert loss == pytest.approx(theirs.item(), rel=1e-5)


@pytest.mark.parametrize("name", FIELDS)
def test_an_export_gives_the_trained_logits(name, root, alone, tmp_path):
    before, after, _ = alone[name]
    assert (after - before)[..., :256].abs().max() > 0.1
    assert_same_logits(after, export(root / name / "run", tmp_path))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == name


def test_bf16_training_goes_on_from_the_imported_weights(root, alone, tmp_path):
    """The optimizer's fp32 copies are made before the weights arrive."""
    exported = load(export(root / "bf16", tmp_path)).state_dict()
    for key, weight in tiny_model("olmoe").state_dict().items():
        assert exported[key].dtype == torch.bfloat16
        assert relative_error(exported[key], weight) < 0.01, key


@pytest.mark.parametrize("overrides", OWN_RUNS, ids=range(len(OWN_RUNS)))
def test_a_run_of_our_own_exports(overrides, root, alone, tmp_path, capsys):
    assert_same_logits(alone[overrides][1], export(root / str(list(OWN_RUNS).index(overrides)), tmp_path))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == OWN_RUNS[overrides]
    said, own_class = capsys.readouterr().err, OWN_RUNS[overrides] == "moe_plugin"
    assert ("trust_remote_code" in said) == own_class == (tmp_path / "modeling_moe_plugin.py").exists()
    assert "keeps outputs but not training" in said or OWN_RUNS[overrides] in ("moe_plugin", "qwen3")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=False)
    assert tokenizer(TEXT).input_ids == list(TEXT.encode())
    assert (tokenizer.decode(list(TEXT.encode())), tokenizer.eos_token_id) == (TEXT, 0)


@pytest.mark.parametrize("name", SHIPPED)
def test_a_shipped_recipe_exports(name, root, alone, tmp_path):
    assert_same_logits(alone[name][1], export(root / name, tmp_path))
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == SHIPPED[name]


@pytest.mark.parametrize("index", [7, 8])
def test_our_own_class_generates_alike_with_a_cache_and_after_saving(index, root, alone, tmp_path):
    model = load(export(root / str(index), tmp_path / "export"))
    model.save_pretrained(tmp_path / "saved")
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    afresh = load(tmp_path / "saved").generate(TOKENS[:, :5], use_cache=False, **options)
    assert torch.equal(model.generate(TOKENS[:, :5], **options), afresh)


def test_a_bias_is_exported_in_fp32_whatever_the_dtype(root, alone, tmp_path):
    wide, narrow = (load(export(root / "5", tmp_path / dtype, "--dtype", dtype)) for dtype in ("fp32", "bf16"))
    biases = [model.model.layers[0].mlp.gate.e_score_correction_bias for model in (wide, narrow)]
    assert biases[0].any() and torch.equal(*biases)
    assert narrow(TOKENS).logits.dtype == torch.bfloat16


def test_an_imported_bias_cannot_be_left_out(root, tmp_path):
    arguments = [*command(root, "glm4_moe", "moe.bias.rate=0"), f"run_dir={tmp_path}"]
    assert "holds a selection bias" in run_ranks(1, refusal_of, arguments)[0]


def test_what_cannot_be_exported_is_refused(root, alone, tmp_path, capsys):
    def refusal(run, *options):
        assert main(["convert", "export", str(run), str(tmp_path / "out"), *options]) == 2
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    assert "qwen2_moe cannot represent a selection bias" in refusal(root / "5", "--architecture", "qwen2_moe")
    assert "mixtral cannot represent moe.shared_width=12" in refusal(root / "0", "--architecture", "Mixtral")
    (checkpoint,) = (root / "0").glob("checkpoints/step-*")
    moved = shutil.copytree(checkpoint, tmp_path / "far" / "away")
    assert "with --recipe" in refusal(moved)
    edited = tmp_path / "edited.yaml"
    for key, old, new in (("merge", "olmo", "routed_unit_sum"), ("rope_base", 1, 5), ("sliding_window", "null", 4)):
        edited.write_text((root / "0" / "recipe.yaml").read_text().replace(f"{key}: {old}", f"{key}: {new}"))
        assert f".{key}=" in refusal(moved, "--recipe", str(edited))
    assert_same_logits(alone[""][1], export(moved, tmp_path / "whole", "--recipe", str(root / "0" / "recipe.yaml")))
    shard = next(moved.glob("*.distcp"))
    shard.write_bytes(shard.read_bytes()[::-1])
    assert "is damaged" in refusal(moved, "--recipe", str(root / "0" / "recipe.yaml"))


def test_a_moved_import_resumes_and_other_conventions_get_a_warning(root, alone, tmp_path):
    moved = shutil.copytree(root / "olmoe", tmp_path / "olmoe", ignore=shutil.ignore_patterns("weights"))
    (tmp_path / "text.txt").write_text(TEXT * 200, encoding="utf-8")
    shutil.copytree(root / "olmoe" / "tokenizer", tmp_path / "same")
    branches = {
        "model.sliding_window=4 data.tokenizer=bytes": ["model.sliding_window=4", "data.tokenizer='bytes'"],
        "model.rope_base=500": ["model.rope_base=500.0"],
        "model.rope_base=500 train.init_from=RUN": ["model.rope_base=500.0"],
        "model.rope_base=500 train.init_from=null train.resume_from=RUN train.steps=4": ["model.rope_base=500.0"],
        "data.tokenizer=SAME": [],
        "train.precision=bf16": [],
    }
    commands = [command(tmp_path, "olmoe", "train.steps=4")]
    for index, overrides in enumerate(branches):
        words = command(root, "olmoe", f"train.steps=1 {overrides} run_dir={tmp_path / str(index)}")
        commands.append([w.replace("=RUN", f"={root}/olmoe/run").replace("=SAME", f"={tmp_path}/same") for w in words])
    (warnings,) = run_ranks(1, warnings_of, commands)
    assert [re.findall("(?m)^(.*) differs from ", text) for text in warnings] == [[], *branches.values()]
    assert ["train.precision rounds" in text for text in warnings] == [False] * len(branches) + [True]
    assert (len(metrics(moved / "run")), len(metrics(root / "olmoe" / "run"))) == (4, 3)
    assert metrics(moved / "run")[:3] == metrics(root / "olmoe" / "run")


def test_a_checkpoint_that_no_recipe_wrote_gets_a_warning_with_the_merge(root, alone, tmp_path, capsys):
    (checkpoint,) = (root / "0").glob("checkpoints/step-*")
    bare = shutil.copytree(checkpoint, tmp_path / "bare", ignore=shutil.ignore_patterns(TRAINER_FILE, CHECKSUMS))
    edited = tmp_path / "edited.yaml"
    edited.write_text((root / "0" / "recipe.yaml").read_text().replace("\n  top_k: 2", "\n  top_k: 3"))
    assert_same_logits(alone[""][1], export(bare, tmp_path / "out", "--recipe", str(edited)))
    said = capsys.readouterr().err
    assert "a routed scale of 2 (moe.merge)" in said and "in place of the recipe: moe.top_k=2" in said
    start = [
        *command(root, "olmo-tiny", f"{OWN} train.steps=1"),
        f"train.init_from={bare}",
        f"run_dir={tmp_path / 'run'}",
    ]
    assert "a routed scale of 2 (moe.merge)" in run_ranks(1, warnings_of, [start])[0][0]


def check_runs(cases, results, root, folder):
    for index, ((name, layout), (before, after, _)) in enumerate(zip(cases, results, strict=True)):
        assert_same_logits(before, root / f"{name}-source")
        assert_same_logits(after, export(folder / str(index), folder / f"export-{index}"))
        assert_same_curve(metrics(folder / str(index)), metrics(root / name / "run"), name=f"{name} {layout}")


def commands_for(cases, root, folder):
    return [[*command(root, *case), f"run_dir={folder / str(index)}"] for index, case in enumerate(cases)]


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
def test_any_layout_loads_trains_and_exports_alike(world, root, alone, tmp_path):
    check_runs(LAYOUTS[world], train_and_probe(world, commands_for(LAYOUTS[world], root, tmp_path)), root, tmp_path)


def test_transformer_engines_checkpoint_keys(root, alone, tmp_path):
    cases = [("olmoe", "")]
    results = train_and_probe(1, commands_for(cases, root, tmp_path), function=with_transformer_engines_keys)
    assert b"pre_mlp_layernorm" in next(tmp_path.glob("0/checkpoints/step-*/.metadata")).read_bytes()
    check_runs(cases, results, root, tmp_path)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "transformer_engine"])
def test_on_a_gpu(backend, root, tmp_path):
    pytest.importorskip(backend)
    cases = [(name, f"parallel.accelerator=gpu train.tune=false model.backend={backend}") for name in FIELDS]
    results = train_and_probe(1, commands_for(cases, root, tmp_path), function=without_tf32, backend="nccl")
    for index, (name, (before, after, _)) in enumerate(zip(FIELDS, results, strict=True)):
        assert_same_logits(before, root / f"{name}-source")
        assert_same_logits(after, export(tmp_path / str(index), tmp_path / name))
