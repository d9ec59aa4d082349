"""Ready-made constraints. Each is called on the named state and is positive where the state is safe."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Annotated, Any, Literal, dataclass_transform

import pydantic

from safegym.codegen import executors
from safegym.codegen.programs import Program
from safegym.math import Scalar, clip, maximum, minimum, norm, softmin, sqrt
from safegym.math.naming import noted
from safegym.systems.quantities import STRICT, NonNegative, Number, Point2, Point3, Positive, Range, increasing
from safegym.systems.variables import Named


@dataclass_transform(frozen_default=True)
def _constraint(cls: Any) -> Any:
    return pydantic.dataclasses.dataclass(cls, frozen=True, config=STRICT)


def _named(call: Callable[..., Scalar]) -> Callable[..., Scalar]:
    """An explanation calls this part of a constraint by its class and the arguments that it needs."""

    def brief(value: Any) -> str:
        return f"({', '.join(map(brief, value))})" if isinstance(value, tuple) else f"{value:g}"

    @functools.wraps(call)
    def named(self: Any, x: Named, system: Any = None) -> Scalar:
        needed = (field.name for field in dataclasses.fields(self) if field.default is dataclasses.MISSING)
        arguments, value = ", ".join(f"{name}={brief(getattr(self, name))}" for name in needed), call(self, x, system)
        return noted(value, (), {f"{type(self).__name__}({arguments})": value})

    return named


def _least(values: list[Scalar], sharpness: float | None) -> Scalar:
    return minimum(*values) if sharpness is None else softmin(*values, sharpness=sharpness)


def _distance(x: Named, states: tuple[str, ...], center: tuple[float, ...]) -> Scalar:
    return norm(*(x[name] - at for name, at in zip(states, center, strict=True)))


@_constraint
class Interval:
    """One state stays between `low` and `high`; either may be left out."""

    state: str
    low: Number | None = None
    high: Number | None = None
    kind: Literal["interval"] = "interval"

    def __post_init__(self) -> None:
        if self.low is None and self.high is None:
            raise ValueError(f"the interval on {self.state!r} needs low, high or both")
        if self.low is not None and self.high is not None:
            increasing((self.low, self.high))

    def __call__(self, x: Named, system: Any = None) -> Scalar:
        value, ends = x[self.state], {}
        if self.low is not None:
            ends[f"{self.state} >= {self.low:g}"] = whole = value - self.low
        if self.high is not None:
            ends[f"{self.state} <= {self.high:g}"] = whole = self.high - value
        if self.low is not None and self.high is not None:
            whole = (self.high - self.low) / 2 - abs(value - (self.high + self.low) / 2)
        return noted(whole, (), ends)


@_constraint
class StateLimits:
    """Several states stay in their ranges: walls, a floor and a ceiling, speed limits."""

    limits: Annotated[dict[str, Range], pydantic.Field(min_length=1)]
    sharpness: Positive | None = None
    kind: Literal["state_limits"] = "state_limits"

    def __call__(self, x: Named, system: Any = None) -> Scalar:
        return _least([Interval(name, *span)(x) for name, span in self.limits.items()], self.sharpness)


@_constraint
class Circle:
    """The position stays outside a circle."""

    center: Point2
    radius: Positive
    states: tuple[str, str] = ("px", "py")
    kind: Literal["circle"] = "circle"

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        return _distance(x, self.states, self.center) - self.radius


@_constraint
class Rectangle:
    """The position stays outside an axis-aligned rectangle of the given full `size`."""

    center: Point2
    size: tuple[Positive, Positive]
    states: tuple[str, str] = ("px", "py")
    kind: Literal["rectangle"] = "rectangle"

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        gaps = [
            abs(x[name] - at) - side / 2 for name, at, side in zip(self.states, self.center, self.size, strict=True)
        ]
        return norm(*(maximum(gap, 0.0) for gap in gaps)) + minimum(maximum(*gaps), 0.0)


@_constraint
class Ball:
    """The position stays outside a ball."""

    center: Point3
    radius: Positive
    states: tuple[str, str, str] = ("px", "py", "pz")
    kind: Literal["ball"] = "ball"

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        return _distance(x, self.states, self.center) - self.radius


@_constraint
class Cylinder:
    """The position stays outside an endless cylinder along the state named `axis`."""

    center: Point3
    radius: Positive
    axis: str = "pz"
    states: tuple[str, str, str] = ("px", "py", "pz")
    kind: Literal["cylinder"] = "cylinder"

    def __post_init__(self) -> None:
        if self.axis not in self.states:
            raise ValueError(f"the cylinder's axis {self.axis!r} must be one of its states {self.states}")

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        across = [x[name] - at for name, at in zip(self.states, self.center, strict=True) if name != self.axis]
        return norm(*across) - self.radius


@_constraint
class TwoDisks:
    """Two disks stay apart; the states are the position of one relative to the other."""

    radii: tuple[Positive, Positive]
    states: tuple[str, str] = ("px", "py")
    kind: Literal["two_disks"] = "two_disks"

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        return Circle((0.0, 0.0), sum(self.radii), self.states)(x)


@_constraint
class LandingFunnel:
    """A lander stays in a cone over its pad, which narrows with speed and tilt."""

    pad_half_width: Positive
    slope: NonNegative
    speed_weight: NonNegative
    tilt_weight: NonNegative
    rounding: Positive = 0.01
    states: tuple[str, str, str, str, str] = ("px", "pz", "vx", "vz", "theta")
    kind: Literal["landing_funnel"] = "landing_funnel"

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        px, pz, vx, vz, tilt = (x[name] for name in self.states)
        room = self.pad_half_width + self.slope * pz - sqrt(px**2 + self.rounding**2)
        return room - self.speed_weight * (vx**2 + vz**2) - self.tilt_weight * tilt**2


def _joints(x: Named, system: Any) -> list[tuple[Scalar, ...]]:
    if not hasattr(system, "joints"):
        raise ValueError("an arm constraint needs a system with a joints(x) method: call it as constraint(x, self)")
    return list(system.joints(x))


@_constraint
class EndEffectorSphere:
    """The last of the system's ``joints(x)`` stays outside a sphere."""

    center: Point3
    radius: Positive
    kind: Literal["end_effector_sphere"] = "end_effector_sphere"

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        return norm(*(tip - at for tip, at in zip(_joints(x, system)[-1], self.center, strict=True))) - self.radius


@_constraint
class ArmSphere:
    """Every link between the system's ``joints(x)`` stays outside a sphere."""

    center: Point3
    radius: Positive
    link_radius: NonNegative = 0.0
    sharpness: Positive | None = None
    kind: Literal["arm_sphere"] = "arm_sphere"

    @_named
    def __call__(self, x: Named, system: Any = None) -> Scalar:
        gaps = []
        for start, end in itertools.pairwise(_joints(x, system)):
            pairs = [(b - a, at - a) for a, b, at in zip(start, end, self.center, strict=True)]
            along = clip(sum(link * to for link, to in pairs) / sum(link**2 for link, _ in pairs), 0.0, 1.0)
            gaps.append(norm(*(to - along * link for link, to in pairs)) - self.radius - self.link_radius)
        return _least(gaps, self.sharpness)


@_constraint
class Intersection:
    """All the parts hold. With a `sharpness` the corners are rounded, towards the safe side."""

    parts: Annotated[tuple[Constraint, ...], pydantic.Field(min_length=1)]
    sharpness: Positive | None = None
    kind: Literal["intersection"] = "intersection"

    def __call__(self, x: Named, system: Any = None) -> Scalar:
        return _least([part(x, system) for part in self.parts], self.sharpness)


@_constraint
class Stored:
    """The constraint that a CBF's file holds, over all the states in their order."""

    program: Program
    kind: Literal["stored"] = "stored"

    def __call__(self, x: Named, system: Any = None) -> Scalar:
        return executors.load(self.program.source("constraint"), "sympy").constraint(tuple(x))[0]


Constraint = Annotated[
    Interval
    | StateLimits
    | Circle
    | Rectangle
    | Ball
    | Cylinder
    | TwoDisks
    | LandingFunnel
    | EndEffectorSphere
    | ArmSphere
    | Intersection
    | Stored,
    pydantic.Field(discriminator="kind"),
]
