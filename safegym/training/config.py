"""Read recipes from YAML files and ``key=value`` overrides. Reading never runs code or expands variables."""

import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from safegym.errors import one_line
from safegym.systems import registry
from safegym.systems.system import System
from safegym.training.recipe import Recipe

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_NODES = 10_000
"""Counted with every alias expanded."""
COMMAND_LINE = "on the command line"
_INVISIBLE = {"\t": "; YAML is indented with spaces, not tabs", "\u00a0": "; replace the file's no-break spaces"}
_PACKAGED = Path(__file__).parents[1] / "configs"

Settings = dict[str, Any]


def _parse(source: str, text: bytes) -> Any:
    try:
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > 2 * MAX_NODES:
                raise ValueError(f"it nests deeper than {MAX_DEPTH} levels or holds more than {MAX_NODES} values")
            if "python" in (tag := getattr(event, "tag", None) or ""):
                raise ValueError(f"Python tags are not allowed, found {tag}")
        return OmegaConf.to_container(OmegaConf.load(io.BytesIO(text), max_yaml_expanded_nodes=MAX_NODES))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hints = "".join(hint for character, hint in _INVISIBLE.items() if character.encode() in text)
        raise ValueError(f"{source}: {line}{str(error.problem).split('. ')[0]}{hints}") from None
    except yaml.reader.ReaderError:
        raise ValueError(f"{source} is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    except (ValueError, OSError, OmegaConfBaseException) as error:
        raise ValueError(f"{source}: {' '.join(str(error).split())}") from None


def parse_file(path: str | os.PathLike[str]) -> Settings:
    """A recipe file's settings, unchecked."""
    try:
        with Path(path).expanduser().open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path} is larger than a recipe may be ({MAX_BYTES // 2**20} MiB)")
    settings = _parse(str(path), text)
    if not isinstance(settings, dict):
        raise ValueError(f"{path} must hold key: value lines, not a list")
    return settings


def read_file(path: str | os.PathLike[str]) -> Settings:
    """A recipe file's settings, checked as far as they can be without the system."""
    settings = parse_file(path)
    checked(settings, str(path), whole=False)
    return settings


def read_overrides(overrides: Sequence[str]) -> Settings:
    """Settings from arguments such as ``refine.rounds=10``."""
    settings: Settings = {}
    seen = set()
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals and text):
            raise ValueError(f"{override!r} is not of the form key=value")
        if key in seen:
            raise ValueError(f"{key} is given twice")
        seen.add(key)
        value = _parse(override, f"value: {text}".encode())["value"]
        for part in reversed(key.split(".")):
            value = {part: value}
        settings = merged(settings, value)
    return settings


def read_system_overrides(overrides: Sequence[str], also: Sequence[str] = ()) -> Settings:
    """For a command that trains nothing: ``params.NAME=VALUE``, and the keys in `also`."""
    settings = read_overrides(overrides)
    for key in sorted(settings.keys() - {"params", *also}):
        allowed = " and ".join(["the system's parameters", *also])
        raise ValueError(f"unknown key {key!r}; only {allowed} can be set here, as in params.{key}")
    checked(settings, COMMAND_LINE)
    return settings


def merged(*layers: Mapping[str, Any]) -> Settings:
    """Later layers win, key by key. An empty heading changes nothing."""
    result: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(result.get(key), dict) and (value is None or isinstance(value, Mapping)):
                result[key] = merged(result[key], value or {})
            else:
                result[key] = value
    return result


def checked(settings: Mapping[str, Any], source: str, whole: bool = True, system: System | None = None) -> Recipe:
    """The settings as a recipe. Unless they are `whole`, a later layer may still mend a clash between them."""
    try:
        return Recipe.model_validate(settings, context={"whole": whole, "parameters": system and system.parameters})
    except pydantic.ValidationError as error:
        raise ValueError(f"{source}: {one_line(error)}") from None


def packaged(system: System, maximal: bool) -> Settings:
    """A built-in system's own recipe. With other parameters its times no longer apply, and are derived."""
    if not registry.is_built_in(system):
        return {}
    path = _PACKAGED / f"{system.name}.yaml"
    settings = _parse(str(path), path.read_bytes())
    tuned = settings.pop("when_maximal", {})
    settings = merged(settings, tuned if maximal else {})
    if not registry.is_stock(system):
        return merged(settings, {"refine": {"step": None}}) | {"horizon": None, "validation": {}}
    return settings


def to_yaml(recipe: Recipe) -> str:
    return OmegaConf.to_yaml(recipe.model_dump(mode="json"))
