"""Find the system that a user means: a built-in name, a Gymnasium id, ``file.py:Class``, an env or a System."""

import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from safegym.errors import unknown
from safegym.systems import registry
from safegym.systems.system import System


def runs_code(name: str) -> bool:
    """Whether resolving this name imports the user's code, which only the command line may ask for."""
    return ":" in name and registry.find(name) is None


_sources_run: dict[Path, bytes] = {}


def module_in(path: Path) -> ModuleType:
    """The file as a module. It runs again after an edit, since a cluster's workers outlive a sweep."""
    source, taken = path.read_bytes(), sys.modules.get(path.stem)
    name = path.stem if taken is None or getattr(taken, "__file__", None) == str(path) else f"_user_{path.stem}"
    module = sys.modules.get(name)
    if module is None or module.__file__ != str(path) or _sources_run.setdefault(path, source) != source:
        # As when the file is run as a script, its neighbours can be imported.
        sys.path.append(str(path.parent))
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = str(path)
        try:
            # Cached bytecode would miss an edit made within the second.
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        _sources_run[path] = source
    return module


def _class_in_file(file: str, name: str) -> type[System]:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"{file}: no such file")
    module = module_in(path)
    systems = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, System) and value is not System
    }
    if name not in systems:
        raise ValueError(f"{file}: {unknown('System subclass', name, systems)}")
    return systems[name]


def resolve(source: Any, params: Mapping[str, Any] | None = None) -> tuple[System, float | None]:
    """The system, with `params` applied, and the control period if an env gives one."""
    if isinstance(source, str):
        file, _, name = source.rpartition(":")
        if registry.find(source):
            return registry.make_system(source, params), None
        if file.endswith(".py"):
            return registry.build(_class_in_file(file, name), params), None
        if source.endswith(".py"):
            raise ValueError(f"name the class too, as in {source}:MyRobot")
        if not file and source not in gym.registry:
            raise ValueError(unknown("system", source, registry.ALL_NAMES))
        try:
            source = gym.make(source)
        except (gym.error.Error, ImportError) as error:
            raise ValueError(f"cannot make {source}: {error}") from None
    plant = getattr(source, "unwrapped", None)
    system, dt = (source, None) if plant is None else (getattr(plant, "system", None), getattr(plant, "dt", None))
    if not isinstance(system, System):
        raise TypeError(
            f"{source} has no dynamics to learn from; give a System instance that models it, or its SystemEnv"
        )
    return registry.build(type(system), system.parameters | dict(params)) if params else system, dt


def canonical(name: str) -> str:
    """A built-in system's own spelling; any other name as it is."""
    return registry.find(name) or name


def from_anywhere(name: str) -> str:
    """The name, such that it means the same in any working folder."""
    file, _, cls = name.rpartition(":")
    return f"{Path(file).expanduser().resolve()}:{cls}" if file.endswith(".py") else name


def without_file(name: str) -> str:
    """The class in ``file.py:Class``; any other name as it is."""
    return name.rpartition(".py:")[2]
