"""Puts a tokenizer, its chat templates and the model's generation settings beside converted weights."""

import logging
import shutil
from pathlib import Path
from typing import Any

from moe_plugin import ConfigError
from moe_plugin_recipes.convert.files import read_json, write_json
from moe_plugin_recipes.data.tokenizer import load_tokenizer, tokenizer_files

_log = logging.getLogger(__name__)

GENERATION, TOKEN_IDS = "generation_config.json", "token_ids.json"
# Data only: a model's folder may also hold code.
_COMPANIONS = (
    *("added_tokens.json", "additional_chat_templates/*.jinja", "chat_template.jinja", "chat_template.json"),
    *(GENERATION, "merges.txt", "special_tokens_map.json", "tokenizer.model", "vocab.json"),
)
_ROLES = ("bos_token", "eos_token", "pad_token")


def write_tokenizer(name: str, folder: Path, vocab_size: int, original: str | None = None) -> dict[str, Any]:
    """Returns config.json's ids of the special tokens.

    `name` is as in `data.tokenizer`. If it replaces the model's own tokenizer, `original` names that one's folder,
    whose generation settings still apply.
    """
    try:
        tokenizer = load_tokenizer(name)
    except ConfigError as error:
        raise ConfigError(f"{error} --tokenizer names another.") from None
    if tokenizer.vocab_size > vocab_size:
        raise ConfigError(
            f"The tokenizer {name!r} has {tokenizer.vocab_size} tokens and the model {vocab_size}; give the model's "
            "own with --tokenizer."
        )
    source: Path | None = None
    settings: dict[str, Any] = {}
    if name == "bytes":
        write_json(folder / "tokenizer.json", _bytes_definition())
    else:
        source, settings = _copy_files(name, folder)
    vocabulary = _special_ids(read_json(folder / "tokenizer.json"))
    if own_code := settings.pop("auto_map", None):
        _log.warning("The tokenizer's own code (auto_map) is left behind; tokenizer.json alone will split the text.")
    if own_code or not settings.get("tokenizer_class"):
        # Otherwise transformers takes the class of the model's architecture, which splits text in its own way.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    older = _optional_json(folder / "special_tokens_map.json")
    tokens = {role: settings.get(role) or older.get(role) for role in _ROLES}
    if not tokens["eos_token"]:
        ends = (token for token in vocabulary if [vocabulary[token]] == list(tokenizer.end_of_document))
        settings["eos_token"] = tokens["eos_token"] = next(ends, None)
    write_json(folder / "tokenizer_config.json", settings)
    ids = {f"{role}_id": vocabulary.get(t["content"] if isinstance(t, dict) else t) for role, t in tokens.items()}
    if original not in (None, name) and (model := Path(original).expanduser()).is_dir():
        return _keep_generation(model, folder, ids)
    return ids | (_stated_ids(source) if source else {})


def _copy_files(name: str, folder: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the folder that they came from, and the tokenizer's settings."""
    definition, settings = tokenizer_files(name)
    if not Path(name).expanduser().exists():
        from huggingface_hub import snapshot_download

        try:  # They arrive in the folder of tokenizer.json, whose name is the commit.
            snapshot_download(name, revision=definition.parent.name, allow_patterns=list(_COMPANIONS))
        except Exception as error:  # The Hub client raises those of its HTTP library.
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"The chat templates of {name!r} cannot be fetched ({cause:.200}); give its folder with --tokenizer."
            ) from None
    shutil.copyfile(definition, folder / "tokenizer.json")
    for pattern in _COMPANIONS:
        for file in filter(Path.is_file, definition.parent.glob(pattern)):
            copy = folder / file.relative_to(definition.parent)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    return definition.parent, read_json(settings) if settings else {}


def _stated_ids(source: Path) -> dict[str, Any]:
    """A model's config may name other ids than its tokenizer does, such as several that end a turn."""
    stated = _optional_json(source / TOKEN_IDS) or _optional_json(source / "config.json")
    return {f"{role}_id": stated[f"{role}_id"] for role in _ROLES if stated.get(f"{role}_id") is not None}


def _keep_generation(model: Path, folder: Path, ids: dict[str, Any]) -> dict[str, Any]:
    """The model's sampling settings always stay. Its token ids stay if the new tokenizer's end token is among them."""
    stated, generation = _stated_ids(model), _optional_json(model / GENERATION)
    stops = (stated | generation).get("eos_token_id")
    same_ids = ids["eos_token_id"] in (stops if isinstance(stops, list) else [stops])
    if generation:
        write_json(folder / GENERATION, generation if same_ids else generation | ids)
    return ids | stated if same_ids else ids


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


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
