"""A shipped name or a YAML file, with `key=value` overrides → a `Recipe`; and back to YAML."""

import dataclasses
import hashlib
import itertools
import json
import typing
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from moe_plugin.config.fields import build
from moe_plugin.config.presets import PRESET_KEYS, with_preset
from moe_plugin.errors import ConfigError, nearest
from moe_plugin_recipes.recipe import Model, Recipe

MAX_RECIPE_BYTES = 2**20
MAX_RECIPE_VALUES = 10_000
_SHIPPED = resources.files("moe_plugin_recipes") / "shipped"


def shipped_recipes() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _SHIPPED.iterdir())


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Without a `run_dir`, each distinct command gets a folder of its own under `runs/`, and so resumes itself."""
    try:
        tree = parse_recipe(name)
        if any(o.startswith("moe.preset=") and o != "moe.preset=null" for o in overrides):
            _forget_conventions(tree)
        for override in overrides:
            apply_override(tree, override)
        values = _resolved(tree, Path(name).expanduser().parent.absolute())
    except MissingMandatoryValue as error:
        raise ConfigError(
            f"{error.full_key} has no default in {name}; add {error.full_key}=... to the command."
        ) from None
    except OmegaConfBaseException as error:
        raise ConfigError(f"{error.full_key or name}: {str(error).splitlines()[0]}") from None
    if values.get("run_dir") is None:
        values["run_dir"] = _default_run_dir(name, overrides)
    return build_recipe(values)


def _resolved(tree: DictConfig, folder: Path) -> dict[str, Any]:
    if "recipe_folder" in tree:
        raise ConfigError("recipe_folder stands for the folder of the recipe's file, and cannot be set; remove it.")
    tree.recipe_folder = str(folder).replace("${", r"\${")
    values = typing.cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    del values["recipe_folder"]
    return values


def _default_run_dir(name: str, overrides: Sequence[str]) -> str:
    """`runs/NAME` belongs to the shipped NAME, or else to `./NAME.yaml`. Any other file adds its path to the hash."""
    file, words = Path(name).expanduser(), list(overrides)
    if name.lower() not in shipped_recipes():
        file = file.parent.resolve() / file.name
        if file.is_relative_to(Path.cwd()):  # As `runs/` is, so that a project can move with its runs.
            file = file.relative_to(Path.cwd())
        if str(file) != f"{file.stem}.yaml" or file.stem.lower() in shipped_recipes():
            words.append(str(file))
    tag = "-" + hashlib.sha256(json.dumps(words).encode()).hexdigest()[:8] if words else ""
    return f"runs/{file.stem}{tag}"


def build_recipe(values: dict[str, Any]) -> Recipe:
    values = {key: value for key, value in values.items() if value is not None}  # A heading with nothing under it.
    if isinstance(model := values.get("model", {}), dict) and isinstance(moe := values.get("moe"), dict):
        moe = {"hidden_size": build(Model, model, "model.").hidden_size} | moe
        values["moe"] = moe if (preset := moe.pop("preset", None)) is None else with_preset(preset, moe, "moe.")
    return build(Recipe, values)


def _forget_conventions(tree: DictConfig) -> None:
    """A preset on the command line wins over the file, as any override does."""
    if isinstance(moe := tree.get("moe"), DictConfig):
        for key in moe.keys() & PRESET_KEYS:
            del moe[key]


def recipe_values(recipe: Recipe) -> dict[str, Any]:
    """Plain mappings and lists that `load_recipe` would turn into the same recipe."""
    values = json.loads(json.dumps(dataclasses.asdict(recipe)))
    del values["moe"]["hidden_size"]
    return values


def recipe_yaml(recipe: Recipe) -> str:
    escaped = json.dumps(recipe_values(recipe)).replace("${", r"\\${")  # Text must not turn into an interpolation.
    return OmegaConf.to_yaml(json.loads(escaped))


def parse_recipe(name: str) -> DictConfig:
    try:
        if name.lower() in shipped_recipes():
            text = (_SHIPPED / f"{name.lower()}.yaml").read_text(encoding="utf-8")
        else:
            with open(Path(name).expanduser(), encoding="utf-8-sig") as file:
                text = file.read(MAX_RECIPE_BYTES + 1)
        if len(text) > MAX_RECIPE_BYTES:
            raise ConfigError(f"Recipe {name!r} is over the limit of {MAX_RECIPE_BYTES} characters; is it a recipe?")
        if _too_many_values(root := yaml.compose(text, yaml.SafeLoader)):
            raise ConfigError(
                f"Recipe {name!r} is over the limit of {MAX_RECIPE_VALUES} keys and values; name many data files by "
                "a folder or a pattern."
            )
        tree = OmegaConf.create(text) if isinstance(root, yaml.MappingNode) else None
    except FileNotFoundError:
        raise ConfigError(
            f"Recipe {name!r} is neither shipped nor a file. {nearest(name, shipped_recipes())}"
        ) from None
    except OSError as error:
        raise ConfigError(f"Recipe {name!r} cannot be read: {error.strerror}. Give a YAML file.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"Recipe {name!r} is not UTF-8; save it in that encoding.") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ConfigError(f"Recipe {name!r} has a control character on line {line}; save it as UTF-8 text.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise ConfigError(f"Recipe {name!r} is not valid YAML: {_problem(error)}.") from None
    if not isinstance(tree, DictConfig):
        raise ConfigError(f"Recipe {name!r} holds no mapping of keys; start from the recipe.yaml of a run.")
    return tree


def _too_many_values(root: yaml.Node | None) -> bool:
    """Each use of an alias counts, since a few lines of them can stand for billions of values."""
    nodes = [root]
    for node in nodes:
        if isinstance(node, yaml.CollectionNode):
            nodes += itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        if len(nodes) > MAX_RECIPE_VALUES:
            return True
    return False


def apply_override(tree: DictConfig, override: str) -> None:
    key, equals, text = override.partition("=")
    if not (equals and key and text):
        raise ConfigError(f"{override!r} is not an override; write key=value, such as train.steps=100.")
    try:
        # A path such as 007 or `a: b` stays text.
        verbatim = _takes_text(key) and text != "null" and not text.startswith(("[", "{", '"', "'"))
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([] if verbatim else [f"value={text}"]))
        OmegaConf.update(tree, key, parsed.get("value", text))
    except (yaml.YAMLError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise ConfigError(f"{key}={text!r} cannot be read: {_problem(error)}.") from None


def _takes_text(key: str) -> bool:
    hint: Any = Recipe
    for part in key.split("."):
        hint = typing.get_type_hints(hint).get(part) if dataclasses.is_dataclass(hint) else None
    return hint is str or str in typing.get_args(hint)


def _problem(error: Exception) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        line = error.problem_mark.line + 1
        # An open quote or a missing colon is noticed only further down.
        begun = error.context_mark.line + 1 if error.context_mark and "mapping" not in str(error.context) else line
        return f"{error.problem}, on line {line}" + (f", {error.context} from line {begun}" if begun < line else "")
    return str(error).splitlines()[0]
