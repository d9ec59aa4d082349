"""V = c − r, where r ≥ 0 is a sine network."""

import hashlib
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from safegym.cbf import storage
from safegym.cbf.frozen import FrozenCBF, Layer, Policy, hidden_widths
from safegym.cbf.inputs import derive, lie, lie_source
from safegym.cbf.tuning import Tuning
from safegym.codegen import executors
from safegym.codegen.programs import Program
from safegym.systems.system import System

if TYPE_CHECKING:
    from safegym.export.casadi import CasadiCBF


def _sigmoid(z: Tensor) -> Tensor:
    """onnxruntime's own rounds small values to zero. Yet even a tiny L_gV decides an infeasible QP."""
    return 1 / (1 + torch.exp(-z)) if executors.is_exporting() else torch.sigmoid(z)


class CBF(nn.Module):
    """A learned control barrier function: states (..., nx) to V (...). Its safe set is {V > 0}.

    V = c(x) − scale·softplus(z(features(x))), so the set lies inside the constraint's whatever the weights are.
    The states of any lagging actuators may follow the declared ones; otherwise they are at the middle of their range.
    """

    def __init__(
        self,
        system: System,
        hidden: Sequence[int],
        scale: float,
        tuning: Tuning,
        beta: float = 10.0,
        recipe: dict[str, Any] | None = None,
        inputs: Program | None = None,
    ) -> None:
        super().__init__()
        self.system, self.hidden, self.scale, self.beta = system, tuple(hidden), scale, beta
        self._tuning, self._tested, self.recipe = tuning, b"", recipe or {}
        self.policy: Policy | None = None
        """The filter's learned backup."""
        self.inputs = inputs or derive(system)
        self._feature_source = self.inputs.source("features")
        widths = [len(self.inputs.results), *hidden, 1]
        # Callers load or draw the weights themselves; the user's random stream must not move.
        with torch.random.fork_rng(devices=[]):
            self.layers: Any = nn.ModuleList(nn.Linear(*pair) for pair in itertools.pairwise(widths))

    @classmethod
    def thawed(cls, frozen: FrozenCBF) -> Self:
        if frozen.formula:
            raise TypeError("a hand-written barrier has no network; CBFLayer and SafetyFilter take it as it is")
        cbf = cls(
            frozen.system,
            hidden_widths(frozen.layers),
            frozen.scale,
            frozen.tuning,
            frozen.beta,
            frozen.recipe,
            frozen.inputs,
        )
        cbf.load_state_dict({name: torch.from_numpy(array) for name, array in frozen.arrays().items()})
        cbf.tuning, cbf.policy = frozen.tuning, frozen.policy
        return cbf

    def _digest(self) -> bytes:
        weights = (part.detach().cpu().float().numpy().tobytes() for part in self.parameters() if not part.is_meta)
        return hashlib.sha256(repr((self.scale, self.beta)).encode() + b"".join(weights)).digest()

    @property
    def tuning(self) -> Tuning:
        """The filter's settings. What a fit found out about V holds only while the weights stay as it left them."""
        is_stale = self._tuning and self._tuning.holds and self._tested != self._digest()
        return self._tuning.untested() if is_stale else self._tuning

    @tuning.setter
    def tuning(self, tuning: Tuning) -> None:
        self._tuning, self._tested = tuning, self._digest()

    def frozen(self) -> FrozenCBF:
        layers = tuple(
            Layer(*(part.detach().cpu().float().numpy().copy() for part in (layer.weight, layer.bias)))
            for layer in self.layers
        )
        return FrozenCBF(self.system, self.inputs, layers, self.scale, self.beta, self.tuning, self.recipe, self.policy)

    def initialise(self, generator: torch.Generator, frequency: float) -> None:
        """Draw weights that keep each layer's phases at unit spread; `frequency` scales the first layer's."""
        for layer in self.layers:
            gain = frequency if layer is self.layers[0] else 0.1 if layer is self.layers[-1] else 1.0
            bound = gain * (3 / layer.in_features) ** 0.5
            nn.init.uniform_(layer.weight, -bound, bound, generator)
            nn.init.uniform_(layer.bias, -gain, gain, generator)

    def features(self, x: Tensor) -> Tensor:
        components = self.system.extend(x).unbind(-1)
        functions = executors.load(self._feature_source, "torch")
        return executors.stack(functions.features(components), components[0])

    def _logit_and_phases(self, features: Tensor) -> tuple[Tensor, list[Tensor]]:
        *hidden, last = self.layers
        activation, phases = features.to(last.weight.dtype), []
        for layer in hidden:
            phases.append(layer(activation))
            activation = torch.sin(phases[-1])
        return last(activation).squeeze(-1), phases

    def logit(self, features: Tensor) -> Tensor:
        """z, the network's output before the softplus."""
        return self._logit_and_phases(features)[0]

    def residual(self, logit: Tensor) -> Tensor:
        return self.scale * nn.functional.softplus(logit, self.beta)

    def forward(self, x: Tensor) -> Tensor:
        x = self.system.extend(x)
        return self.system.extended.c(x) - self.residual(self.logit(self.features(x)))

    def _residual_and_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """r and ∂r/∂features. The chain rule is written out, since a call of autograd cannot be exported."""
        logit, phases = self._logit_and_phases(self.features(x))
        *hidden, last = self.layers
        slope = (self.scale * _sigmoid(self.beta * logit)).unsqueeze(-1) @ last.weight
        for layer, phase in zip(hidden[::-1], phases[::-1], strict=True):
            slope = (slope * torch.cos(phase)) @ layer.weight
        return self.residual(logit), slope.to(x.dtype)

    def _lie(self, x: Tensor, slope: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        functions = executors.load(lie_source(self.system.extended.equations, self.inputs), "torch")
        rates, costate = lie(functions, x.unbind(-1), slope.unbind(-1))
        return executors.stack(rates, torch.broadcast_tensors(x[..., 0], slope[..., 0])[0]), costate

    def lie(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """V (...), L_fV (...) and L_gV (..., nu), at the worst errors. All carry gradients unless autograd is off."""
        residual, slope = self._residual_and_slope(x := self.system.extend(x))
        rates = self.lie_from_slope(x, slope)
        return self.system.extended.c(x) - residual, rates[..., 0], rates[..., 1:]

    def lie_from_slope(self, x: Tensor, slope: Tensor) -> Tensor:
        """L_fV and L_gV side by side, (..., 1 + nu), given ∂r/∂features."""
        return self._lie(x, slope)[0]

    def guidance(self, x: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """What the two players go by: L_gV, and for a plant with errors, the components of V's gradient."""
        rates, costate = self._lie(x, self._residual_and_slope(x)[1])
        return rates[..., 1:], costate

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `load_cbf` reads."""
        storage.write(self.frozen(), path)

    def to_casadi(self) -> CasadiCBF:
        """V and its Lie derivatives as CasADi functions, with a copy of the weights. Needs the `casadi` extra."""
        from safegym.export.casadi import from_cbf

        return from_cbf(self)

    def extra_repr(self) -> str:
        return f"system={self.system.name}"


def load_cbf(source: str | os.PathLike[str], maximal: bool = False, system: System | None = None) -> CBF:
    """A shipped CBF by its system's name, or one from a file or a run's folder.

    `maximal` picks the largest shipped set rather than the one made for filtering. A built-in system is rebuilt from
    the file; pass your own as `system`. A `system` that differs from the one trained for is refused.
    """
    return CBF.thawed(storage.read(source, maximal, system))
