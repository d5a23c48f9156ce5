"""Model folders as they come, and what a conversion leaves on disk."""

import itertools
import json
import os
import pickle
import resource
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from moe_plugin import ConfigError, registry
from moe_plugin_recipes.cli import main
from moe_plugin_recipes.convert.checkpoint import Checkpoint
from moe_plugin_recipes.convert.imported import open_import
from moe_plugin_recipes.loading import load_recipe
from tests.recipes.convert.models import DENSE, FIELDS, TEXT, convert, load, save, tensors, tiny_model

ROUTER = "model.layers.1.mlp.gate.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save(tiny_model("qwen3_moe"), tmp_path_factory.mktemp("qwen3"))


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "mon modèle")


def refusal(capsys, *arguments):
    """Its one line. Nothing may be left behind."""
    before = set(arguments[2].parent.rglob("*"))
    capsys.readouterr()
    assert convert(*arguments) == 2
    assert set(arguments[2].parent.rglob("*")) == before
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(("name", "stacked"), [*itertools.product(FIELDS, (False, True)), *((n, False) for n in DENSE)])
def test_a_round_trip_keeps_every_bit_in_either_layout_of_experts(name, stacked, tmp_path, capsys):
    model = tiny_model(name).bfloat16()
    usual = save(model, tmp_path / "usual")
    source = save(model, tmp_path / "source", save_original_format=not stacked, max_shard_size="20KB")
    assert any(key.endswith("gate_up_proj") for key in tensors(source)) == stacked
    capsys.readouterr()
    assert convert("import", source, tmp_path / "in") == convert("export", tmp_path / "in", tmp_path / "out") == 0
    said = capsys.readouterr().err
    assert "load PreTrainedTokenizerFast" in said if name == "qwen2" else not said
    torch.testing.assert_close(tensors(tmp_path / "out"), tensors(usual), rtol=0, atol=0)
    config = (exported := load(tmp_path / "out")).config
    for field in ("max_position_embeddings", "rms_norm_eps", "router_aux_loss_coef", "eos_token_id"):
        assert getattr(config, field, None) == getattr(model.config, field, None), field
    torch.testing.assert_close(exported.model.rotary_emb.inv_freq, tiny_model(name).model.rotary_emb.inv_freq)
    assert exported.model.rotary_emb.attention_scaling == pytest.approx(model.model.rotary_emb.attention_scaling)
    assert load_recipe(str(tmp_path / "in" / "recipe.yaml")).train.precision == "bf16"
    expected = transformers.PreTrainedTokenizerFast(tokenizer_file=str(source / "tokenizer.json"))(TEXT).input_ids
    assert 257 in expected
    loader = transformers.PreTrainedTokenizerFast if name == "qwen2" else transformers.AutoTokenizer
    assert loader.from_pretrained(tmp_path / "out")(TEXT).input_ids == expected


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(ROUTER), f"lacks {ROUTER}"),
        (lambda t: t.update({ROUTER: t[ROUTER][:3]}), f"{ROUTER} is (3, 32)"),
        (lambda t: t.update({ROUTER: t[ROUTER].to(torch.float8_e4m3fn)}), "F8_E4M3"),
        (lambda t: t.update({"model.layers.1.mlp.gate.bias": torch.ones(4)}), "has model.layers.1.mlp.gate.bias"),
        (lambda t: t.update({"lm_head.weight": torch.ones(384, 32)}), "set tie_word_embeddings to false"),
        (lambda t: t.update({"model.layers.1.mlp.experts.down_proj": torch.ones(4, 32, 24)}), "twice"),
    ],
)
def test_tensors_that_do_not_fit_the_config(change, cause, source, capsys):
    change(weights := {name: tensor.clone() for name, tensor in tensors(source).items()})
    save_file(weights, source / "model.safetensors")
    assert cause in refusal(capsys, "import", source, source.parent / "out")


def test_deepseeks_release_format(tmp_path, capsys):
    """FP8 blocks with their scales, a multi-token prediction layer, and a reference to the folder's own code."""
    source = save(tiny_model("deepseek_v3").bfloat16(), tmp_path / "source")
    weights, name = tensors(source), "model.layers.1.mlp.shared_experts.up_proj.weight"  # [12, 32]
    small, scales = weights[name].to(torch.float8_e4m3fn), torch.rand(2, 4) + 0.5
    extra = {name: small, f"{name}_scale_inv": scales, "model.layers.2.eh_proj.weight": torch.ones(2, 2)}
    save_file({key: tensor.clone() for key, tensor in (weights | extra).items()}, source / "model.safetensors")
    fields = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}, "auto_map": {"a": "b.C"}}
    (source / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | fields))
    assert convert("import", source, tmp_path / "in") == convert("export", tmp_path / "in", tmp_path / "out") == 0
    said = capsys.readouterr().err
    assert "FP8" in said and "multi-token prediction" in said and "auto_map" in said
    expected = torch.tensor([[float(small[i, j]) * scales[i // 8, j // 8] for j in range(32)] for i in range(12)])
    assert torch.equal(tensors(tmp_path / "out")[name], expected.bfloat16())


def test_missing_and_damaged_files(source, capsys):
    def cause():
        return refusal(capsys, "import", source, source.parent / "out")

    weights, index = source / "model.safetensors", source / "model.safetensors.index.json"
    (source / "tokenizer.json").write_text("{")
    assert "--tokenizer names another" in cause()
    weights.write_bytes(weights.read_bytes()[:-1])
    assert "model.safetensors' cannot be read" in cause()
    weights.unlink()
    (source / "pytorch_model.bin").touch()
    assert "are never read" in cause()
    index.write_text(json.dumps({"weight_map": {ROUTER: "part-1.safetensors"}}))
    assert "part-1.safetensors' cannot be read" in cause()
    index.write_text(json.dumps({"weight_map": {ROUTER: "../other.safetensors"}}))
    assert "files of its own folder" in cause()
    (source / "config.json").unlink()
    assert "has no config.json" in cause()
    assert "holds no checkpoint" in refusal(capsys, "export", source, source.parent / "out")


def test_a_folder_is_never_overwritten_or_half_written(source, tmp_path, capsys):
    assert "is left alone" in refusal(capsys, "import", source, source)
    assert "cannot be written" in refusal(capsys, "import", source, source / "config.json")
    (empty := tmp_path / "empty").mkdir()
    inode, limits = empty.stat().st_ino, resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))  # The first two files fit, and the third does not.
    try:
        causes = [refusal(capsys, "import", source, target) for target in (empty, tmp_path / "new")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert all("cannot be written" in cause and "too large" in cause for cause in causes), causes
    assert convert("import", source, empty) == 0
    assert sorted(os.listdir(empty)) == ["import.json", "recipe.yaml", "tokenizer", "weights"]
    assert empty.stat().st_ino == inode
    assert {file.stat().st_mode for file in empty.glob("*/*")} == {(empty / "recipe.yaml").stat().st_mode}


def test_a_models_code_is_not_taken_along(source, tmp_path):
    (source / "custom.py").write_text("raise SystemExit")
    settings = {"auto_map": {"AutoTokenizer": ["custom.Mine", None]}, "tokenizer_class": "Mine", "chat_template": "hi"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    assert convert("import", source, tmp_path / "in") == convert("export", tmp_path / "in", tmp_path / "out") == 0
    assert list(tmp_path.rglob("*.py")) == [source / "custom.py"]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == "hi"


def test_a_checkpoints_index_is_read_without_running_it(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / ".metadata").write_bytes(pickle.dumps(MakesAFolder()))
    with pytest.raises(ConfigError, match="cannot be read"):
        Checkpoint(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_model_without_a_tokenizer_asks_for_one(source, tmp_path, capsys):
    (source / "tokenizer.json").unlink()
    assert convert("import", source, tmp_path / "a") == convert("export", tmp_path / "a", tmp_path / "out") == 0
    assert "has no tokenizer.json" in capsys.readouterr().err
    assert load(tmp_path / "out").config.eos_token_id is None
    with pytest.raises(ConfigError, match=r"add data\.tokenizer="):
        load_recipe(str(tmp_path / "a" / "recipe.yaml"))
    assert convert("import", source, tmp_path / "b ${c}", "--tokenizer", "bytes") == 0
    assert load_recipe(str(tmp_path / "b ${c}" / "recipe.yaml")).data.tokenizer == str(tmp_path / "b ${c}/tokenizer")


def test_a_copy_of_an_import_has_nothing_to_do_with_the_original(source, tmp_path):
    assert convert("import", source, tmp_path / "in") == 0
    copy = shutil.copytree(tmp_path / "in", tmp_path / "à l'autre: bout")
    recipe = load_recipe(str(copy / "recipe.yaml"))
    paths = (recipe.train.init_from, recipe.run_dir, recipe.data.tokenizer)
    assert paths == (str(copy), f"{copy}/run", f"{copy}/tokenizer")
    with pytest.raises(ConfigError, match=r"recipe_folder .* cannot be set"):
        load_recipe(str(copy / "recipe.yaml"), ["recipe_folder=other"])


def test_an_edited_recipe_does_not_change_an_export(source, tmp_path, capsys):
    assert convert("import", source, tmp_path / "in") == 0
    recipe = tmp_path / "in" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("rope_base: 300", "rope_base: 900"))
    assert "model.rope_base=900.0 differs from the 300" in refusal(capsys, "export", tmp_path / "in", tmp_path / "out")


def test_a_recipe_with_a_registered_part_exports(source, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(registry.merge_rules, "_parts", {})
    code = "from moe_plugin import Scales, registry\nregistry.merge_rules.register('unit')(lambda *_: Scales(1, 1))"
    (tmp_path / "own_merge.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    assert convert("import", source, tmp_path / "in") == 0
    recipe = tmp_path / "in" / "recipe.yaml"
    recipe.write_text(recipe.read_text().replace("\nmoe:\n", "\nmoe:\n  merge: unit\n"))
    assert "moe.merge='unit' is unknown" in refusal(capsys, "export", tmp_path / "in", tmp_path / "out")
    assert convert("export", tmp_path / "in", tmp_path / "out", "--import", "own_merge") == 0


def test_an_overflow_is_not_exported(source, tmp_path, capsys):
    weights = {name: tensor.clone() for name, tensor in tensors(source).items()}
    weights[ROUTER][0, 0] = 1e5
    save_file(weights, source / "model.safetensors")
    assert convert("import", source, tmp_path / "in") == 0
    assert "router.weight is not finite" in refusal(
        capsys, "export", tmp_path / "in", tmp_path / "o", "--dtype", "FP16"
    )


def test_a_run_cannot_give_imported_weights_another_meaning(source, tmp_path, capsys):
    imported = tmp_path / "in"
    assert convert("import", source, imported) == 0
    recipe = str(imported / "recipe.yaml")
    for override in ("moe.merge=olmo", "moe.normalize=false", "moe.top_k=3", "model.norm_eps=1e-6", "model.layers=4"):
        with pytest.raises(ConfigError, match=f"^{override.partition('=')[0]}=.* differs"):
            open_import(imported, load_recipe(recipe, [override]))
    with pytest.raises(ConfigError, match=r"above model\.vocab_size=384"):
        load_recipe(recipe).padded_vocabulary(385)
    assert main(["train", "olmo-tiny", f"train.init_from={source}", f"run_dir={tmp_path / 'run'}"]) == 2
    assert "run moe-plugin convert import on it" in capsys.readouterr().err
    (imported / "import.json").write_text('{"version": 2}')
    with pytest.raises(ConfigError, match="upgrade moe-plugin"):
        open_import(imported, load_recipe(recipe))
