"""`System`: a control-affine plant ẋ = f(x) + g(x)u and its constraint c(x) ≥ 0."""

import copy
import dataclasses
import functools
import math
import sys
import typing
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, dataclass_transform

import numpy as np
import pydantic
from numpy.typing import NDArray

from safegym.codegen import executors
from safegym.codegen.integrator import Stepping
from safegym.errors import one_line
from safegym.math import Scalar
from safegym.systems.body import Body, require_translation
from safegym.systems.constraints import Constraint
from safegym.systems.controls import ControlSet, Polytope
from safegym.systems.domain import Domain
from safegym.systems.equations import PROBES, Equations, significant
from safegym.systems.mirrors import Mirror, holding
from safegym.systems.quantities import Range
from safegym.systems.uncertainty import Errors, Uncertainty
from safegym.systems.variables import Control, Named, State, position

if TYPE_CHECKING:
    from safegym.export.casadi import CasadiSystem

_MAX_SUBSTEPS = 10_000
_DERIVED = {"f", "g", "c", "vertices", "name", "parameters", "region", "control_set", "equations", "time_scale"}
_DERIVED |= {"errors", "lagging", "extended", "declared"}


def check_period(dt: Any) -> float:
    if isinstance(dt, bool) or not isinstance(dt, int | float | np.number) or not 0 < dt < math.inf:
        raise ValueError(f"dt must be a positive number of seconds, got {dt!r}")
    return float(dt)


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
class _Parameterised:
    """Makes each subclass a frozen dataclass, whose annotated attributes are its parameters."""

    def __init_subclass__(cls) -> None:
        inherited = getattr(cls, "__dataclass_fields__", {})
        # Without its annotation, a dataclass would ignore a subclass's new default.
        restated = {name: field.type for name, field in inherited.items() if name in vars(cls)}
        cls.__annotations__ = restated | cls.__annotations__
        for name in restated:
            if not isinstance(default := vars(cls)[name], dataclasses.Field) and isinstance(
                default, dict | Uncertainty
            ):
                setattr(cls, name, dataclasses.field(default_factory=functools.partial(copy.deepcopy, default)))
        dataclasses.dataclass(cls, frozen=True, kw_only=True, eq=False)


class _Declared:
    """A property that an instance's own value hides. Unlike a `cached_property`, it can be pickled with its class."""

    def __init__(self, getter: Callable[[Any], Any]) -> None:
        self._getter = getter

    def __get__(self, system: Any, owner: type | None = None) -> Any:
        return self if system is None else self._getter(system)


@functools.cache
def _validator(cls: type) -> type[pydantic.BaseModel]:
    hints = typing.get_type_hints(cls, include_extras=True)
    fields: dict[str, Any] = {
        f"field_{index}": (hints[field.name], pydantic.Field(alias=field.name))
        for index, field in enumerate(dataclasses.fields(cls))
    }
    config = pydantic.ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True)
    return pydantic.create_model(cls.__name__, __config__=config, **fields)


class System(_Parameterised):
    """Subclass this with `states`, `controls`, `dynamics` and `constraint`; annotated attributes are parameters.

    The equations are traced once, at construction, and then run on NumPy, on torch and as machine code.
    """

    states: ClassVar[tuple[State, ...]]
    controls: ClassVar[tuple[Control, ...]]
    control_polytope: ClassVar[Polytope | None] = None
    """Further limits on the controls, within their box."""
    choices: ClassVar[Sequence[Sequence[float]] | None] = None
    """If given, only these controls exist. Action i of a `Discrete` space is ``choices[i]``."""
    quaternion: ClassVar[tuple[str, ...]] = ()
    """The names (w, x, y, z) of four states that form a unit quaternion."""
    mirrors: ClassVar[tuple[Mirror, ...]] = ()
    """Symmetries. Each halves what a network must learn, but lets V jump a little where the two sides meet."""
    body: ClassVar[Body | None] = None
    """The room that the robot takes up, if its obstacles are to be given at run time."""
    dt: ClassVar[float | None] = None
    """The usual control period in seconds; derived from the dynamics when left out."""

    domain: dict[str, Range] = dataclasses.field(default_factory=dict)
    """Other ranges for states, by name."""
    limits: dict[str, Range] = dataclasses.field(default_factory=dict)
    """Other limits for controls, by name."""
    constraints: tuple[Constraint, ...] = ()
    """Constraints that together take the place of the system's own."""
    enclosed: bool = True
    """Whether the domain's bounds join the constraint."""
    saturate: bool = True
    """Whether the states declared as saturated are clipped."""
    uncertainty: Uncertainty = dataclasses.field(default_factory=Uncertainty)
    """How far the real plant may be from the equations. A mapping serves too."""

    def __init_subclass__(cls) -> None:
        for name in sorted((vars(cls).keys() | cls.__annotations__.keys()) & _DERIVED):
            raise TypeError(
                f"{cls.__name__}.{name} would hide System.{name}, which is derived from dynamics and constraint; "
                "give a parameter a whole word for a name, such as gravity"
            )
        for name in ("states", "controls", "mirrors"):
            # A plain property would hide what `domain` and `limits` change.
            if isinstance(declared := vars(cls).get(name), property) and declared.fget:
                setattr(cls, name, _Declared(declared.fget))
        super().__init_subclass__()

    def dynamics(self, x: Named, u: Named) -> Sequence[Scalar]:
        """The rate of each state, affine in u."""
        raise TypeError("it must be defined, as dynamics(self, x, u)")

    def constraint(self, x: Named) -> Scalar:
        """A number that is positive where x is safe. A system with a body need have none."""
        if self.body:
            return 1.0
        raise TypeError("it must be defined, as constraint(self, x)")

    def __post_init__(self) -> None:
        try:
            checked = _validator(typing.cast(type, type(self))).model_validate(self.parameters)
        except pydantic.ValidationError as error:
            raise ValueError(f"{self.name}: {one_line(error)}") from None
        vars(self).update(zip(self.parameters, vars(checked).values(), strict=True))
        states = self._variables("states", State, self.domain)
        if not self.saturate:
            states = tuple(dataclasses.replace(state, saturated=False) for state in states)
        vars(self).update(states=states, controls=self._variables("controls", Control, self.limits))
        self._check_on_samples()
        # A range need not be symmetric, nor need two actuators that a mirror swaps be alike.
        keeps_mirrors = not (self.errors.parameters or self.lagging or np.ptp(self.errors.actuators))
        vars(self).update(mirrors=tuple(holding(self)) if keeps_mirrors else ())

    def _variables(self, attribute: str, kind: type, ranges: dict[str, tuple[float, float]]) -> tuple[Any, ...]:
        declared = getattr(self, attribute, None)
        declared = (declared,) if isinstance(declared, kind) else declared
        if not isinstance(declared, tuple | list) or not declared or not all(isinstance(v, kind) for v in declared):
            raise TypeError(f"{self.name}.{attribute} must be a tuple of {kind.__name__}(name, low, high)")
        variables, names = list(declared), [variable.name for variable in declared]
        if len(set(names)) < len(names):
            raise ValueError(f"{self.name}.{attribute} repeats a name: {', '.join(names)}")
        for name, (low, high) in ranges.items():
            try:
                index = position(kind.__name__.lower(), name, names)
            except ValueError as error:
                raise ValueError(f"{self.name}: {error}") from None
            variables[index] = dataclasses.replace(variables[index], low=low, high=high)
        return tuple(variables)

    def _check_on_samples(self) -> None:
        x, control = self.region.spread(PROBES), self.vertices[0]
        with np.errstate(all="ignore"):
            finite = np.isfinite(np.c_[self.f(x) + self.g(x).sum(-1), self.c(x)])
        if not finite.all():
            row, column = np.argwhere(~finite)[0]
            part = [*(f"the rate of {state.name!r}" for state in self.states), "the constraint"][column]
            raise ValueError(f"{self.name}: {part} is not finite at {self.region.describe(x[row])}")
        with np.errstate(all="ignore"):
            for w in (self.errors.low, self.errors.high) if self.errors.parameters else ():
                if not all(np.isfinite(rate).all() for rate in self.functions("numpy").rate(x.T, control, w)):
                    raise ValueError(f"{self.name}: the dynamics are not finite at an end of uncertainty.parameters")
        if self.body:
            require_translation(self.equations)
        if not self.equations.relevant:
            raise ValueError(f"{self.name}: the constraint depends on no state")

    def __getstate__(self) -> dict[str, Any]:
        return self.parameters

    def __setstate__(self, parameters: dict[str, Any]) -> None:
        vars(self).update(parameters)
        self.__post_init__()

    def __deepcopy__(self, memo: dict[int, Any]) -> System:
        return self

    @property
    def name(self) -> str:
        return type(self.declared).__name__

    @property
    def parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def region(self) -> Domain:
        """The domain as a box, with sampling."""
        if self.body is None:
            return Domain(self.states, self.quaternion)
        if not isinstance(self.body, Body):
            raise TypeError(
                f'{self.name}.body must be a Body, such as Body(("px", "py"), radius=0.25); got {self.body!r}'
            )
        names = [state.name for state in self.states]
        own = [self.states[position("state", name, names)] for name in self.body.position]
        roaming = [state.name for state in own if not (self.enclosed and state.enclosed)]
        return Domain(self.states, self.quaternion, self.body.position, roaming)

    @functools.cached_property
    def control_set(self) -> ControlSet:
        try:
            return ControlSet(self.controls, self.control_polytope, self.choices)
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from None

    @property
    def vertices(self) -> NDArray[np.float64]:
        """The corners of the control set, or its choices, (M, nu)."""
        return self.control_set.vertices

    @functools.cached_property
    def errors(self) -> Errors:
        """The uncertainty as numbers."""
        return Errors(self)

    @property
    def is_opposed(self) -> bool:
        """Whether a backup is learned against an opponent. A body's must come to rest, and its errors get a tube."""
        return self.errors.are_bounded and not self.body

    @functools.cached_property
    def lagging(self) -> list[int]:
        """The controls that reach the plant through a lag."""
        return self.errors.lagging(self)

    @functools.cached_property
    def extended(self) -> System:
        """The system with a further state for each lagging actuator. This is what a CBF is a function of."""
        return _WithActuators(plant=self) if self.lagging else self

    @property
    def declared(self) -> System:
        """The user's own system, of which this may be the extension."""
        return self.plant if isinstance(self, _WithActuators) else self

    def extend(self, x: Any) -> Any:
        """States of the extended system. Actuators that x leaves out are at the middle of their range."""
        declared = self.declared
        if not declared.lagging or x.shape[-1] != len(declared.states):
            return x
        components = [x[..., i] for i in range(x.shape[-1])]
        return executors.stack(components + self.control_set.middle[declared.lagging].tolist(), components[0])

    @functools.cached_property
    def equations(self) -> Equations:
        return Equations(self)

    def functions(self, library: str) -> SimpleNamespace:
        """The generated plant functions for "numpy" or "torch", over components."""
        return executors.load(self.equations.plant_source, library)

    def _evaluate(self, name: str, x: Any) -> Any:
        if "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor):
            library, x = "torch", x if x.is_floating_point() else x.float()
        else:
            library, x = "numpy", np.asarray(x)
            x = x if x.dtype.kind == "f" else x.astype(float)
        self.region.check_shape(x)
        components = x.unbind(-1) if library == "torch" else np.moveaxis(x, -1, 0)
        result = getattr(self.functions(library), name)(components)
        return executors.stack(result if isinstance(result, tuple) else [result], components[0])

    def f(self, x: Any) -> Any:
        """The drift: (..., nx) to (..., nx), in NumPy or torch as given."""
        return self._evaluate("drift", x)

    def g(self, x: Any) -> Any:
        """The input matrix: (..., nx) to (..., nx, nu)."""
        gains = self._evaluate("gains", x)
        return gains.reshape(*gains.shape[:-1], len(self.states), len(self.controls))

    def c(self, x: Any) -> Any:
        """The constraint, with the domain's bounds where they join it: (..., nx) to (...)."""
        return self._evaluate("constraint", x)[..., 0]

    @functools.cached_property
    def time_scale(self) -> float:
        """The seconds in which the fastest state, or the constraint, typically crosses half of its range."""
        x = self.region.spread(PROBES)
        inside = x[self.c(x) > 0]
        x = inside if len(inside) >= 16 else x
        rates = self.f(x) + np.einsum("nij,nj->ni", self.g(x), self.vertices[np.arange(len(x)) % len(self.vertices)])
        fastest = np.sqrt(np.mean(rates**2, 0) / (3 * x.var(0))).max()
        if not fastest > 0:
            raise ValueError(f"{self.name}: no state ever moves")
        return significant(1 / fastest)

    @property
    def default_period(self) -> float:
        return self.dt or significant(self.time_scale / 12)

    def to_casadi(self, dt: float | None = None) -> CasadiSystem:
        """The equations and a step of `dt` seconds as CasADi functions. Needs the `casadi` extra."""
        from safegym.export.casadi import from_system

        return from_system(self, dt)

    def stepping(self, dt: float | None = None) -> Stepping:
        """How the env and the filter integrate one control period."""
        period = check_period(self.default_period if dt is None else dt)
        substeps = max(2, math.ceil(2 * period / min(self.default_period, 2 * self.time_scale) - 1e-9))
        if substeps > _MAX_SUBSTEPS:
            raise ValueError(
                f"dt={period:g} s is far too long for {self.name}, whose usual dt is {self.default_period:g}"
            )
        return Stepping(period, substeps, "rk4")


class _WithActuators(System):
    """`Equations` derives its dynamics and its constraint from the plant's."""

    plant: System

    def __post_init__(self) -> None:
        plant, taken = self.plant, set(self.plant.region.names)
        actuators = []
        for control in (plant.controls[j] for j in plant.lagging):
            name = f"{control.name}_actuator"
            while name in taken:
                name += "_"
            actuators.append(State(name, control.low, control.high, control.unit, saturated=True))
        shared = {
            name: getattr(plant, name)
            for name in ("controls", "control_set", "choices", "quaternion", "errors", "enclosed", "body")
        }
        vars(self).update(shared, states=(*plant.states, *actuators), dt=plant.default_period, lagging=[])
        vars(self).update(uncertainty=plant.uncertainty)
