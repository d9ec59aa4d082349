"""Which plant a CBF was trained for: a description that names differences, and a numeric fingerprint that finds any."""

import dataclasses
import json
from typing import Any

import numpy as np
import pydantic_core

from safegym.systems import registry
from safegym.systems.system import System

_PROBES = 256
"""Enough to notice a change of the constraint or the dynamics in about 1% of the domain."""
_MEANINGS = {
    "f": "drift f",
    "g": "input matrix g",
    "c": "constraint",
    "vertices": "control set",
}


def describe(system: System) -> dict[str, Any]:
    """Plain data. A parameter that is not data appears as the name of its type."""

    def plain(value: Any) -> Any:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else type(value).__name__

    description = {
        "name": system.name,
        "built_in": registry.is_built_in(system),
        # An exact system is described as it was before there was any other kind.
        "parameters": {key: value for key, value in system.parameters.items() if key != "uncertainty" or value},
        "states": [dataclasses.asdict(state) for state in system.states],
        "controls": [dataclasses.asdict(control) for control in system.controls],
    }
    if system.body:
        description["body"] = {"position": system.region.position, "radius": system.body.radius}
    description |= {"has_choices": True} if system.control_set.is_finite else {}
    description |= {"errors": system.errors.described()} if system.uncertainty else {}
    return dict(json.loads(pydantic_core.to_json(description, fallback=plain)))


def fingerprint(system: System, states: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """What the plant's equations give at some states."""
    x = system.region.spread(_PROBES) if states is None else states
    x = x.astype(np.float32).astype(float)
    values = {"states": x, "f": system.f(x), "g": system.g(x), "c": system.c(x), "vertices": system.vertices}
    return {name: np.ascontiguousarray(value, np.float32) for name, value in values.items()}


def agree(old: np.ndarray, new: np.ndarray) -> bool:
    return old.shape == new.shape and np.allclose(new, old, rtol=1e-5, atol=1e-6 * np.abs(old).max(0) + 1e-12)


def _changes(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    return [f"{prefix}{key} is {new[key]}, not {old[key]}" for key in old if key in new and old[key] != new[key]]


def _differences(described: dict[str, Any], marks: dict[str, np.ndarray], system: System) -> list[str]:
    now = describe(system)
    if any(len(described[part]) != len(now[part]) for part in ("states", "controls")):
        return [f"it has {len(now['states'])} states and {len(now['controls'])} controls"]
    bodies = described.get("body"), now.get("body")
    found = [f"its body is {bodies[1]}, not {bodies[0]}"] * (bodies[0] != bodies[1])
    if bool(described.get("has_choices")) != system.control_set.is_finite:
        found.append("its controls are " + ("a few choices" if system.control_set.is_finite else "continuous"))
    for old, new in zip(described["states"] + described["controls"], now["states"] + now["controls"], strict=True):
        physical = {key: old[key] for key in ("low", "high", "periodic", "saturated") if key in old}
        found += _changes(physical, new, f"{new['name']}'s ")
    with np.errstate(all="ignore"):
        values = fingerprint(system, marks["states"])
    found += [f"its {meaning} differs" for key, meaning in _MEANINGS.items() if not agree(marks[key], values[key])]
    # A parameter can change the plant between the probes, as a small obstacle does.
    named = _changes(described["parameters"], now["parameters"]) if described["name"] == now["name"] else []
    seen_elsewhere = "domain ", "limits ", "saturate ", "uncertainty "
    spelled_out = [change for change in named if not change.startswith(seen_elsewhere)]
    old, new = described.get("errors", {}), now.get("errors", {})
    none = dict.fromkeys(old | new, "none")
    return spelled_out + _changes(none | old, none | new, "uncertainty.") + found


def fit_command(system: System) -> str:
    """The command that trains a CBF for this system."""
    import shlex

    now = describe(system)
    target, defaults = f"your_file.py:{system.name}", {}
    if now["built_in"]:
        target, defaults = system.name, describe(registry.make_system(system.name))["parameters"]
    else:
        defaults = {field.name: field.default for field in dataclasses.fields(system)}
        defaults |= {"domain": {}, "limits": {}, "constraints": []}
    changed = [
        f"params.{key}={json.dumps(value)}" for key, value in now["parameters"].items() if value != defaults.get(key)
    ]
    return shlex.join(["python", "-m", "safegym.training.fit", "--env", target, *changed])


def require_match(described: dict[str, Any], marks: dict[str, np.ndarray], system: System) -> None:
    """Refuse a system other than the one described."""
    if differences := _differences(described, marks, system):
        raise ValueError(
            f"this CBF was trained for {'another ' * (described['name'] == system.name)}{described['name']}; in the "
            f"given {system.name}, {'; '.join(differences)}. Train one for it: {fit_command(system)}"
        )


def require_same(trained: System, system: System) -> None:
    if trained is not system:
        require_match(describe(trained), fingerprint(trained), system)


def covers(model: System, plant: System) -> bool:
    """Whether the plant is one of those that the model's uncertainty allows."""
    ours, theirs = model.errors, plant.errors
    if not ours.are_bounded or type(model) is not type(plant) or not set(theirs.parameters) <= set(ours.parameters):
        return False
    ranges = theirs.described().get("parameters", {})
    for name, low, high in zip(ours.parameters, ours.low, ours.high, strict=False):
        if not all(low <= end <= high for end in ranges.get(name, [plant.parameters[name]])):
            return False
    is_within = all(
        (getattr(theirs, kind) <= getattr(ours, kind)).all() for kind in ("actuators", "disturbance", "noise")
    )
    if not (is_within and ours.delay == theirs.delay and np.array_equal(ours.lags, theirs.lags)):
        return False
    otherwise = plant.parameters | {name: model.parameters[name] for name in [*ours.parameters, "uncertainty"]}
    return not _differences(describe(model), fingerprint(model), registry.build(type(plant), otherwise))


def _ranges_kept(system: System) -> list[Any]:
    """What the plant does to its states beside integrating them."""
    kept = [(state.periodic, state.saturated and (state.low, state.high)) for state in system.states]
    return [*kept, system.region.quaternion]


def require_same_dynamics(trained: System, system: System) -> None:
    """Refuse a system that moves or is driven differently, whatever its constraint."""
    marks, alike = fingerprint(trained), len(trained.states) == len(system.states)
    values = fingerprint(system, marks["states"]) if alike else {}
    parts = [_MEANINGS[key] for key in ("f", "g", "vertices") if not (alike and agree(marks[key], values[key]))]
    parts += ["choices"] * (trained.control_set.is_finite != system.control_set.is_finite)
    parts += ["uncertainty"] * (trained.errors.described() != system.errors.described())
    for part in parts + ["saturation of their states"] * (_ranges_kept(trained) != _ranges_kept(system)):
        raise ValueError(f"several CBFs need one plant, but {trained.name} and {system.name} differ in the {part}")
