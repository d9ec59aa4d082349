"""The CBF file: safetensors, with one JSON header. It holds data only, so reading it runs no code."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
import safetensors
import safetensors.numpy

from safegym.cbf import identity
from safegym.cbf.coverage import require_cover
from safegym.cbf.frozen import AnyCBF, FrozenCBF, Layer, Policy, hidden_widths
from safegym.cbf.inputs import derive
from safegym.cbf.repertoire import Repertoire
from safegym.cbf.rest import Rest
from safegym.cbf.tuning import Tuning
from safegym.codegen import executors
from safegym.codegen.programs import Program
from safegym.errors import SystemNeededError, one_line, unknown
from safegym.files import write_whole
from safegym.systems import registry
from safegym.systems.constraints import Stored
from safegym.systems.quantities import Positive
from safegym.systems.system import System

FORMAT_VERSION = 2
MAX_BYTES = 256 * 2**20
SHIPPED = Path(__file__).parent / "weights"
_PLANT = "plant."
Hidden = Annotated[list[pydantic.PositiveInt], pydantic.Field(min_length=1)]
CBFSource = AnyCBF | str | os.PathLike[str]


class _Plant(pydantic.BaseModel):
    name: str
    built_in: bool
    parameters: dict[str, Any]
    states: list[dict[str, Any]]
    controls: list[dict[str, Any]]
    errors: dict[str, Any] = {}
    body: dict[str, Any] | None = None
    has_choices: bool = False


class _Policy(pydantic.BaseModel):
    inputs: Program
    hidden: Hidden
    rest: Rest | None
    opponent: Hidden | None = None
    repertoire: Repertoire | None = None
    scenarios: tuple[tuple[pydantic.FiniteFloat, ...], ...] = ()

    @classmethod
    def of(cls, policy: Policy) -> _Policy:
        hidden, opponent = map(hidden_widths, (policy.layers, policy.opponent))
        return cls(
            inputs=policy.inputs,
            hidden=hidden,
            rest=policy.rest,
            opponent=opponent or None,
            scenarios=policy.scenarios,
            repertoire=policy.repertoire,
        )


class _Header(pydantic.BaseModel, allow_inf_nan=False):
    plant: _Plant
    hidden: Hidden
    scale: Positive
    beta: Positive
    tuning: Tuning
    recipe: dict[str, Any]
    inputs: Program | None = None
    constraint: Program | None = None
    policy: _Policy | None = None
    """Version 1 has none of the last three."""


def _checksum(header: str, arrays: dict[str, np.ndarray]) -> str:
    return hashlib.sha256(header.encode() + b"".join(arrays[key].tobytes() for key in sorted(arrays))).hexdigest()


def write(cbf: FrozenCBF, path: str | os.PathLike[str]) -> None:
    policy = cbf.policy
    header = _Header(
        plant=_Plant(**identity.describe(cbf.system)),
        hidden=hidden_widths(cbf.layers),
        scale=cbf.scale,
        beta=cbf.beta,
        tuning=cbf.tuning,
        recipe=cbf.recipe,
        inputs=cbf.inputs,
        constraint=Program.of([cbf.system.equations.c], cbf.system.equations.x),
        policy=_Policy.of(policy) if policy else None,
    ).model_dump_json()
    arrays = cbf.arrays() | (policy.arrays() if policy else {})
    arrays |= {_PLANT + key: array for key, array in identity.fingerprint(cbf.system).items()}
    metadata = {"format": "safegym-cbf", "version": str(FORMAT_VERSION), "header": header}
    metadata["sha256"] = _checksum(header, arrays)
    write_whole(Path(path).expanduser(), safetensors.numpy.save(arrays, metadata))


def shipped_path(name: str, maximal: bool) -> Path:
    return SHIPPED / f"{name}{'.maximal' * maximal}.safetensors"


def _locate(source: str | os.PathLike[str], maximal: bool) -> Path:
    if isinstance(source, str) and (name := registry.find(source)):
        if not shipped_path(name, maximal).exists():
            raise ValueError(f"no {'maximal ' * maximal}CBF ships for {name}; train one with safegym fit --env {name}")
        return shipped_path(name, maximal)
    path = Path(source).expanduser()
    path = path / "cbf.safetensors" if path.is_dir() else path
    if not path.is_file():
        looks_like_name = len(path.parts) == 1 and not path.suffix
        raise ValueError(
            unknown("system", source, registry.ALL_NAMES) if looks_like_name else f"{path}: no such CBF file"
        )
    return path


def _parse(path: Path) -> tuple[_Header, dict[str, np.ndarray]]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than a CBF file may be ({MAX_BYTES // 2**20} MiB)")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "safegym-cbf":
                raise ValueError(f"{path} is a safetensors file, but not a safegym CBF")
            if metadata.get("version") not in ("1", str(FORMAT_VERSION)):
                raise ValueError(
                    f"{path} has format version {metadata.get('version')}, and this safegym reads up to "
                    f"{FORMAT_VERSION}; upgrade safegym to open a newer file"
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated, or is not a CBF file ({error})") from None
    if metadata.get("sha256") != _checksum(metadata.get("header", ""), arrays):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum")
    try:
        return _Header.model_validate_json(metadata.get("header", "")), arrays
    except pydantic.ValidationError as error:
        raise ValueError(f"{path} has a bad header: {one_line(error)}") from None


def _changed_parameters(system: System, stored: dict[str, Any]) -> dict[str, Any]:
    """The stored parameters, with the system's own objects where they agree, since a file holds only plain data."""
    own = identity.describe(system)["parameters"]
    known = {name: value for name, value in stored.items() if name in system.parameters}
    return {name: system.parameters[name] if own.get(name) == value else value for name, value in known.items()}


def _with_its_constraint(system: System, header: _Header) -> System:
    """The system's dynamics under the constraint and the domain that a file was trained for."""
    plant, kind = header.plant, type(system)
    if plant.built_in:
        return registry.make_system(plant.name, plant.parameters)
    if plant.name == system.name and plant.parameters != identity.describe(system)["parameters"]:
        return registry.build(kind, _changed_parameters(system, plant.parameters))
    if plant.name == system.name or header.constraint is None or len(plant.states) != len(system.states):
        return system
    pairs = zip(system.states, plant.states, strict=True)
    domain = {state.name: (stored["low"], stored["high"]) for state, stored in pairs}
    changes = {"domain": domain, "enclosed": False, "constraints": [Stored(header.constraint)]}
    return registry.build(kind, system.parameters | changes)


def _inputs_of_version_1(path: Path, system: System, marks: dict[str, np.ndarray]) -> Program:
    """Derived as the fit derived them, and held to the values that the file keeps of them."""
    program, x = derive(system), marks["states"][: len(marks["features"])].T.astype(float)
    values = executors.stack(executors.load(program.source("features"), "numpy").features(x), x[0])
    if not identity.agree(marks["features"], values):
        raise ValueError(f"{path} was trained on other inputs than {system.name} now gives; were its mirrors changed?")
    return program


def read(
    source: str | os.PathLike[str], maximal: bool = False, system: System | None = None, any_constraint: bool = False
) -> FrozenCBF:
    """`load_cbf` without torch. With `any_constraint`, the file may be for another constraint on the system."""
    if system is not None and not isinstance(system, System):
        raise TypeError(f"system must be a System instance, such as MyRobot(); got {system!r}")
    path = _locate(source, maximal)
    header, arrays = _parse(path)
    if system is None:
        if not header.plant.built_in:
            raise SystemNeededError(path, header.plant.name)
        usual = registry.make_system(header.plant.name)
        changed = identity.describe(usual)["parameters"] != header.plant.parameters
        system = registry.make_system(header.plant.name, header.plant.parameters) if changed else usual
    elif any_constraint:
        system = _with_its_constraint(system, header)
    marks = {key.removeprefix(_PLANT): arrays.pop(key) for key in list(arrays) if key.startswith(_PLANT)}
    identity.require_match(header.plant.model_dump(), marks, system)
    inputs, size = header.inputs or _inputs_of_version_1(path, system, marks), len(system.extended.states)

    def network(prefix: str, features: Program, hidden: list[int], outputs: int) -> tuple[Layer, ...]:
        layers = []
        for index, (before, after) in enumerate(itertools.pairwise([len(features.results), *hidden, outputs])):
            layers.append(Layer(*(arrays.get(f"{prefix}.{index}.{name}", np.empty(0)) for name in Layer._fields)))
            if [part.shape for part in layers[-1]] != [(after, before), (after,)] or features.states != size:
                raise ValueError(f"{path} holds weights that do not fit the network that its header describes")
        return tuple(layers)

    if not all(np.isfinite(array).all() for array in arrays.values()):
        raise ValueError(f"{path} holds weights that are not finite")
    layers, policy = network("layers", inputs, header.hidden, 1), None
    if stored := header.policy:
        if stored.rest and (len(stored.rest.state), len(stored.rest.action)) != (size, len(system.controls)):
            raise ValueError(f"{path} holds a rest point that does not fit its system")
        if stored.repertoire and not (stored.rest and stored.repertoire.fits(size, len(system.controls))):
            raise ValueError(f"{path} holds manoeuvres that do not fit its system")
        if bool(stored.opponent) != system.is_opposed or any(len(one) != size for one in stored.scenarios):
            raise ValueError(f"{path} holds a backup that was not learned against its system's errors")
        own = network("policy", stored.inputs, stored.hidden, len(system.controls))
        other = (
            network("opponent", stored.inputs, stored.opponent, len(stored.inputs.results)) if stored.opponent else ()
        )
        policy = Policy(stored.inputs, stored.rest, own, other, stored.scenarios, stored.repertoire)
    return FrozenCBF(system, inputs, layers, header.scale, header.beta, header.tuning, header.recipe, policy)


def _resolve(source: CBFSource, system: System | None, any_constraint: bool) -> AnyCBF:
    """A CBF given as itself, a name or a path, checked against `system` if there is one.

    With `any_constraint`, it may be for another constraint on the same plant.
    """
    if isinstance(source, str | os.PathLike):
        source = read(source, system=system, any_constraint=any_constraint)
    if not isinstance(source, AnyCBF):
        given = f"the class {source.__name__}, not an instance" if isinstance(source, type) else type(source).__name__
        raise TypeError(f"cbf must be a CBF, a Barrier, a built-in system's name or a file's path; got {given}")
    if system is not None:
        (identity.require_same_dynamics if any_constraint else identity.require_same)(source.system, system)
    return source


def load_all(cbf: CBFSource | Sequence[CBFSource], system: System | None) -> list[AnyCBF]:
    """One CBF, or several for one plant, which together keep the constraint of `system` if there is one."""
    sources: Any = cbf if isinstance(cbf, list | tuple) else [cbf]
    if not sources:
        raise ValueError("cbf is an empty list; give at least one CBF")
    cbfs = [_resolve(source, system, any_constraint=len(sources) > 1) for source in sources]
    for other in cbfs[1:]:
        identity.require_same_dynamics(other.system, cbfs[0].system)
    if system is not None and len(cbfs) > 1:
        require_cover([member.system for member in cbfs], system)
    return cbfs
