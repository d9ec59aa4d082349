"""Mirror symmetries of a plant, which let a network learn one side and serve all."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import sympy
from numpy.typing import NDArray

from safegym.math import cos, primitives, sin
from safegym.systems.domain import Domain

if TYPE_CHECKING:
    from safegym.systems.system import System

_PROBES = 256


@dataclass(frozen=True)
class Mirror:
    """A change of the state that leaves c alone, and turns every motion into another that the controls allow.

    Args:
        negated: The states that change sign, separated by spaces. The first tells the two sides apart.
        turned: The angles that then gain π.
    """

    negated: str
    turned: str = ""

    def __post_init__(self) -> None:
        if not (isinstance(self.negated, str) and isinstance(self.turned, str) and self.negated.split()):
            raise TypeError(f'a Mirror takes the names of states in one string, such as Mirror("py vy"); got {self}')

    def signs(self, region: Domain) -> NDArray[np.float64]:
        return np.where(_marked(region, self.negated), -1.0, 1.0)

    def image(self, region: Domain, x: NDArray[np.float64]) -> NDArray[np.float64]:
        return self.signs(region) * x + math.pi * _marked(region, self.turned)

    def side(self, system: System) -> sympy.Expr:
        """An expression that is positive on one side, and negative on the other."""
        name = self.negated.split()[0]
        state, value = system.states[system.region.index(name)], system.equations.x[system.region.index(name)]
        return cos(value) if name in self.turned.split() else sin(value) if state.periodic else value


def _marked(region: Domain, names: str) -> NDArray[np.bool_]:
    return np.isin(np.arange(len(region.names)), [region.index(name) for name in names.split()])


def _agree(a: NDArray[np.float64], b: NDArray[np.float64]) -> bool:
    return np.allclose(a, b, rtol=0, atol=1e-8 * np.abs(a).max())


def _broken_part(system: System, mirror: Mirror) -> str | None:
    region, signs = system.region, mirror.signs(system.region)
    if any(not system.states[region.index(name)].periodic for name in mirror.turned.split()):
        return "domain, since only an angle can be turned"
    if (region.low != -region.high)[signs < 0].any():
        return "domain"
    x = region.spread(_PROBES)
    image = mirror.image(region, x)
    if not _agree(system.c(x), system.c(image)):
        return "constraint"

    def rates(at: NDArray[np.float64], direction: NDArray[np.float64]) -> NDArray[np.float64]:
        """Sorted, since a mirror may swap the vertices."""
        return np.sort((system.f(at) @ direction)[:, None] + direction @ system.g(at) @ system.vertices.T)

    oblique = np.sqrt(2 + np.arange(len(signs))) / (region.high - region.low)
    return None if _agree(rates(x, signs * oblique), rates(image, oblique)) else "dynamics or control limits"


def holding(system: System) -> list[Mirror]:
    """The system's mirrors, less those that its `domain`, `limits` or `constraints` parameters break."""
    declared = system.mirrors
    if not isinstance(declared, tuple | list) or not all(isinstance(mirror, Mirror) for mirror in declared):
        raise TypeError(f'{system.name}.mirrors must be a tuple such as (Mirror("py vy"),), got {declared!r}')
    broken = {mirror: _broken_part(system, mirror) for mirror in declared}
    for mirror, part in broken.items():
        if part and not (system.domain or system.limits or system.constraints):
            raise ValueError(f"{system.name}: {mirror} is not a symmetry of the {part}")
    return [mirror for mirror, part in broken.items() if not part]


def folded(system: System, expressions: list[sympy.Expr]) -> list[sympy.Expr | None]:
    """Each expression, signed so as to be the same at a state and at its images; None if no sign does that."""
    if not (mirrors := system.mirrors):
        return list(expressions)
    region, sides = system.region, [mirror.side(system) for mirror in mirrors]
    x = region.spread(_PROBES)
    everywhere = np.vstack([x, *(mirror.image(region, x) for mirror in mirrors)])
    values = system.equations.sampled([*sides, *expressions], everywhere).T.reshape(-1, 1 + len(mirrors), _PROBES)
    flipped_by = [
        frozenset(index for index, image in enumerate(images) if _agree(-here, image))
        if all(_agree(here, image) or _agree(-here, image) for image in images)
        else None
        for here, *images in values
    ]
    # For each set of mirrors, a product of the sides' signs that exactly those mirrors flip.
    signs: dict[Any, sympy.Expr] = {frozenset(): sympy.S.One}
    for side, flips in zip(sides, flipped_by, strict=False):
        signs = {others ^ flips: sign * primitives.select(side, 1, -1) for others, sign in signs.items()} | signs
    pairs = zip(expressions, flipped_by[len(sides) :], strict=True)
    return [signs[flips] * expression if flips in signs else None for expression, flips in pairs]
