"""A shipped name or a YAML file, with `key=value` overrides → a `Recipe`; and back to YAML."""

import dataclasses
import itertools
import json
import os
import re
import typing
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationKeyError, MissingMandatoryValue, OmegaConfBaseException

from moe_plugin.config.fields import build
from moe_plugin.config.presets import replaced_by_preset, with_preset
from moe_plugin.errors import ConfigError, nearest
from moe_plugin_recipes.recipe import Model, Recipe
from moe_plugin_recipes.run_names import default_run_dir

MAX_RECIPE_BYTES = 2**20
MAX_RECIPE_VALUES = 10_000
_SHIPPED = resources.files("moe_plugin_recipes") / "shipped"
_PATH_KEYS = (
    *("run_dir", "train.init_from", "train.resume_from"),
    *("data.path", "data.validation_path", "data.tokenizer", "data.cache_dir"),
)
_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)", re.ASCII)


def shipped_recipes() -> list[str]:
    return sorted(file.name.removesuffix(".yaml") for file in _SHIPPED.iterdir())


def load_recipe(name: str, overrides: Sequence[str] = (), base: Recipe | None = None) -> Recipe:
    """Without a `run_dir`, each distinct command gets a folder of its own under `runs/`, and so resumes itself.

    With a `base`, the overrides apply to that, and no file is read.
    """
    try:
        tree = typing.cast(DictConfig, OmegaConf.create(recipe_yaml(base))) if base else parse_recipe(name)
        presets = [o.partition("=")[2] for o in overrides if o.startswith("moe.preset=") and o != "moe.preset=null"]
        if presets:
            _forget_conventions(tree, presets[-1].strip("'\" "))
        overridden = {override: apply_override(tree, override) for override in overrides}
        values = _resolved(tree, Path(name).expanduser().parent.absolute())
    except MissingMandatoryValue as error:
        raise ConfigError(
            f"{error.full_key} has no default in {name}; add {error.full_key}=... to the command."
        ) from None
    except OmegaConfBaseException as error:
        hint = ". An environment variable is written $NAME in a path, or ${oc.env:NAME} anywhere."
        hint = hint if isinstance(error, InterpolationKeyError) else ""
        raise ConfigError(f"{error.full_key or name}: {str(error).splitlines()[0]}{hint}") from None
    _expand_paths(values)
    if values.get("run_dir") is None:
        values["run_dir"] = default_run_dir(name, shipped_recipes(), overrides, overridden)
    return build_recipe(values)


def _resolved(tree: DictConfig, folder: Path) -> dict[str, Any]:
    if "recipe_folder" in tree:
        raise ConfigError("recipe_folder stands for the folder of the recipe's file, and cannot be set; remove it.")
    tree.recipe_folder = str(folder).replace("${", r"\${")
    values = typing.cast(dict[str, Any], OmegaConf.to_container(tree, resolve=True, throw_on_missing=True))
    del values["recipe_folder"]
    return values


def _expand_paths(values: dict[str, Any]) -> None:
    """A shell expands `$NAME` on the command line, so people expect the same of a path in a file."""

    def expanded(key: str, path: Any) -> Any:
        if isinstance(path, list):
            return [expanded(key, item) for item in path]
        if not isinstance(path, str) or os.path.lexists(path):
            return path
        if unset := [name for name in _VARIABLE.findall(path) if not os.environ.get(name)]:
            raise ConfigError(f"{key}={path!r} uses ${unset[0]}, which is not set; export it, or write the path out.")
        if os.path.expanduser(path).startswith("~"):
            raise ConfigError(f"{key}={path!r} begins with the home of an unknown user; write the path out.")
        return _VARIABLE.sub(lambda match: os.environ[match[1]], path)

    for key in _PATH_KEYS:
        section, _, name = key.rpartition(".")
        owner = values.get(section) if section else values
        if isinstance(owner, dict) and name in owner:
            owner[name] = expanded(key, owner[name])


def build_recipe(values: dict[str, Any]) -> Recipe:
    values = {key: value for key, value in values.items() if value is not None}  # A heading with nothing under it.
    if isinstance(model := values.get("model", {}), dict) and isinstance(moe := values.get("moe"), dict):
        moe = {"hidden_size": build(Model, model, "model.").hidden_size} | moe
        values["moe"] = moe if (preset := moe.pop("preset", None)) is None else with_preset(preset, moe, "moe.")
    return build(Recipe, values)


def _forget_conventions(tree: DictConfig, preset: str) -> None:
    """A preset on the command line wins over the file, as any override does."""
    if isinstance(moe := tree.get("moe"), DictConfig):
        for key in replaced_by_preset(preset, typing.cast(dict[str, Any], OmegaConf.to_container(moe)), "moe."):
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
        tree = OmegaConf.create(_decimal(text)) if isinstance(root, yaml.MappingNode) else None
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
        pasted = " It has a no-break space, which YAML does not take for a space." if "\xa0" in text else ""
        raise ConfigError(f"Recipe {name!r} is not valid YAML: {_problem(error)}.{pasted}") from None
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


def apply_override(tree: DictConfig, override: str) -> Any:
    """Returns the value as it was read."""
    key, equals, text = override.partition("=")
    if not (equals and key and text):
        raise ConfigError(f"{override!r} is not an override; write key=value, such as train.steps=100.")
    try:
        # A path such as 007 or `a: b` stays text.
        verbatim = _takes_text(key) and text != "null" and not text.startswith(("[", "{", '"', "'"))
        parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([] if verbatim else [f"value={_decimal(text)}"]))
        OmegaConf.update(tree, key, parsed.get("value", text))
    except (yaml.YAMLError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise ConfigError(f"{key}={text!r} cannot be read: {_problem(error)}.") from None
    return parsed.get("value", text)


def _decimal(text: str) -> str:
    """YAML 1.1 reads 010 as octal, and 1:30 in base 60. This makes the first 10, and the second text."""
    for token in reversed(list(yaml.scan(text, yaml.SafeLoader))):
        if isinstance(token, yaml.ScalarToken) and token.plain:
            if number := re.fullmatch(r"([-+]?)0[0_]*(\d[\d_]*)", token.value):
                written = number[1] + number[2]
            elif re.fullmatch(r"[-+]?\d[\d_]*(:\d+)+(\.[\d_]*)?", token.value):
                written = f"'{token.value}'"
            else:
                continue
            text = text[: token.start_mark.index] + written + text[token.end_mark.index :]
    return text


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
