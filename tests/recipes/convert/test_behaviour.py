"""A conversion carries whatever makes the model behave as it did: templates, stop tokens and each weight's dtype."""

import json
import shutil
from importlib import resources

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file

from moe_plugin_recipes.loading import load_recipe
from tests.recipes.convert.models import convert, load, save, tensors, tiny_model

TEMPLATES = {
    "default": "{{ messages[0].content }}",
    "tool_use": "{{ tools | length }} tools: {{ messages[0].content }}",
}


@pytest.fixture
def source(tmp_path):
    return save(tiny_model("qwen3_moe", eos_token_id=[256, 257], bos_token_id=3), tmp_path / "source")


def round_trip(source, inward=(), outward=()):
    assert convert("import", source, source.parent / "in", *inward) == 0
    assert convert("export", source.parent / "in", source.parent / "out", *outward) == 0
    return source.parent / "out"


def test_named_chat_templates(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, chat_template=TEMPLATES)
    tokenizer.save_pretrained(source)
    assert (source / "additional_chat_templates").is_dir()
    assert transformers.AutoTokenizer.from_pretrained(round_trip(source)).chat_template == TEMPLATES


def test_token_ids_that_only_the_config_states(source):
    (source / "generation_config.json").unlink()
    generation = load(round_trip(source)).generation_config
    assert (generation.eos_token_id, generation.bos_token_id) == ([256, 257], 3)


def test_an_end_token_that_only_the_older_file_names(source):
    (source / "tokenizer_config.json").write_text("{}")
    (source / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "<end>"}}))
    assert json.loads((round_trip(source) / "tokenizer_config.json").read_text()).get("eos_token", "<end>") == "<end>"
    assert transformers.AutoTokenizer.from_pretrained(source.parent / "out").eos_token_id == 256


@pytest.mark.parametrize("direction", ["inward", "outward"])
@pytest.mark.parametrize(("tokenizer", "stops"), [("same", [256, 257]), ("bytes", 0)])
def test_sampling_settings_outlast_another_tokenizer(direction, tokenizer, stops, source, tmp_path):
    transformers.GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=[256, 257]).save_pretrained(source)
    if tokenizer == "same":
        transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tokenizer := tmp_path / "same")
    generation = load(round_trip(source, **{direction: ("--tokenizer", tokenizer)})).generation_config
    assert (generation.temperature, generation.eos_token_id) == (0.6, stops)


@pytest.mark.parametrize("wide", ["mlp.gate.weight", "norm.weight", "embed_tokens.weight"])
def test_fp32_weights_in_a_bf16_model(wide, source):
    mixed = {name: t.clone() if name.endswith(wide) else t.bfloat16() for name, t in tensors(source).items()}
    save_file(mixed, source / "model.safetensors")
    torch.testing.assert_close(tensors(out := round_trip(source)), mixed, rtol=0, atol=0)
    assert load(out).dtype == torch.bfloat16
    assert load_recipe(str(source.parent / "in" / "recipe.yaml")).train.precision == "bf16"


def test_a_tokenizer_by_its_hub_name_brings_its_templates(source, tmp_path, monkeypatch):
    """The Hub's client is given a local folder, from which it fetches only what it is asked for."""
    transformers.AutoTokenizer.from_pretrained(source, chat_template=TEMPLATES).save_pretrained(hub := tmp_path / "hub")
    (snapshot := tmp_path / "snapshot").mkdir()

    def fetch(_, revision, allow_patterns):
        names = [str(file.relative_to(hub)) for file in hub.rglob("*")]
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (snapshot / name).parent.mkdir(exist_ok=True)
            shutil.copy(hub / name, snapshot / name)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: shutil.copy(hub / name, snapshot))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", fetch)
    out = round_trip(source, outward=("--tokenizer", "some/name"))
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == TEMPLATES


def test_names_and_paths_never_reach_the_exported_code(source, tmp_path):
    text = '''"""); print('${oc.env:HOME}')  #'''
    for file, code in {"config.json": {"_name_or_path": text}, "tokenizer_config.json": {"auto_map": [text]}}.items():
        (source / file).write_text(json.dumps(json.loads((source / file).read_text()) | code))
    (source / "modeling_moe_plugin.py").write_text(text)
    assert convert("import", source, imported := tmp_path / f"in {text}") == 0
    assert convert("export", imported, out := tmp_path / f"out {text}", "--architecture", "moe_plugin") == 0
    shipped = resources.files("moe_plugin_recipes.export") / "modeling_moe_plugin.py"
    assert [file.read_bytes() for file in out.rglob("*.py")] == [shipped.read_bytes()]
    assert not [file for file in out.iterdir() if b"print(" in file.read_bytes()]
