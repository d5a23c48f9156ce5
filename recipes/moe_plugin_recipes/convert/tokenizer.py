"""Puts a tokenizer beside converted weights."""

import shutil
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.files import read_json, write_json
from moe_plugin_recipes.data.tokenizer import load_tokenizer, tokenizer_files

# Data only: a model's folder may also hold code.
_COMPANIONS = (
    *("added_tokens.json", "chat_template.jinja", "generation_config.json", "merges.txt"),
    *("special_tokens_map.json", "tokenizer.model", "vocab.json"),
)


def write_tokenizer(name: str, folder: Path, vocab_size: int) -> dict[str, int | None]:
    """`name` is as in `data.tokenizer`. Returns config.json's fields for the special tokens."""
    try:
        tokenizer = load_tokenizer(name)
    except ConfigError as error:
        raise ConfigError(f"{error} --tokenizer names another.") from None
    if tokenizer.vocab_size > vocab_size:
        raise ConfigError(
            f"The tokenizer {name!r} has {tokenizer.vocab_size} tokens and the model {vocab_size}; give the model's "
            "own with --tokenizer."
        )
    settings: dict[str, Any] = {}
    if name == "bytes":
        write_json(folder / "tokenizer.json", _bytes_definition())
    else:
        definition, settings_file = tokenizer_files(name)
        settings = read_json(settings_file) if settings_file else {}
        shutil.copyfile(definition, folder / "tokenizer.json")
        for file in filter(Path.is_file, map(definition.with_name, _COMPANIONS)):
            shutil.copyfile(file, folder / file.name)
    ids = _special_ids(read_json(folder / "tokenizer.json"))
    if settings.pop("auto_map", None) or not settings.get("tokenizer_class"):
        # Otherwise transformers takes the class of the model's architecture, which splits text in its own way.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if not settings.get("eos_token"):
        settings["eos_token"] = next((t for t in ids if [ids[t]] == list(tokenizer.end_of_document)), None)
    write_json(folder / "tokenizer_config.json", settings)
    tokens = {role: settings.get(role) for role in ("bos_token", "eos_token", "pad_token")}
    return {f"{role}_id": ids.get(t["content"] if isinstance(t, dict) else t) for role, t in tokens.items()}


def _special_ids(definition: dict[str, Any]) -> dict[Any, int]:
    """Special tokens are mostly added ones, but may lie in the model's own vocabulary."""
    vocabulary = definition["model"].get("vocab")
    added = {token["content"]: token["id"] for token in definition.get("added_tokens") or ()}
    return (vocabulary if isinstance(vocabulary, dict) else {}) | added


def _bytes_definition() -> dict[str, Any]:
    """No character is in this vocabulary, so each falls back on its UTF-8 bytes."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    return {
        "version": "1.0",
        "added_tokens": [],
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocabulary, "merges": []},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    }
