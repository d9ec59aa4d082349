"""`CBFLayer`: the QP as a differentiable torch module."""

import contextlib
import copy
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from safegym.cbf import identity
from safegym.cbf.formula_module import FormulaModule
from safegym.cbf.frozen import AnyCBF
from safegym.cbf.network import CBF
from safegym.cbf.storage import CBFSource, load_all
from safegym.cbf.tuning import Tuning
from safegym.codegen import executors, integrator
from safegym.filters import convex
from safegym.filters.general_qp import solve_general_qp
from safegym.filters.qp import rounded_within, solve_qp, working_dtype
from safegym.systems.system import System

_Member = CBF | FormulaModule


class _Placed(NamedTuple):
    """What a call needs, on its device and in its type."""

    low: Tensor
    high: Tensor
    frozen: tuple[_Member, ...]


def _copy_of(source: AnyCBF) -> _Member:
    if isinstance(source, CBF):
        return copy.deepcopy(source)
    frozen = source.frozen()
    return FormulaModule(frozen) if frozen.formula else CBF.thawed(frozen)


def _inequality(cbf: _Member, tuning: Tuning, x: Tensor, middle: Tensor, half: Tensor) -> tuple[Tensor, Tensor]:
    """L_fV + L_gV·u + α(V − margin) ≥ 0 as a·v + b ≥ 0, for the normalised control v in u = middle + half·v."""
    value, drift, gains = (part.to(half.dtype) for part in cbf.lie(x))
    return gains * half, drift + gains @ middle + tuning.alpha * (value - tuning.margin)


def _are_one(first: _Member, second: _Member) -> bool:
    """Whether two CBFs for one plant have the same V."""
    if isinstance(first, FormulaModule) and isinstance(second, FormulaModule):
        return first.formula.key == second.formula.key and torch.equal(first.table, second.table)
    if not (isinstance(first, CBF) and isinstance(second, CBF)):
        return False
    if (first.hidden, first.scale, first.beta) != (second.hidden, second.scale, second.beta):
        return False
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return (
        all(torch.equal(ours.cpu().float(), theirs.cpu().float()) for ours, theirs in pairs)
        and identity.describe(first.system) == identity.describe(second.system)
        and np.array_equal(identity.fingerprint(first.system)["c"], identity.fingerprint(second.system)["c"])
    )


def _accept_same_weights(layer: CBFLayer, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A frozen layer has no state, but takes that of a trainable one whose weights have not moved."""
    for name, ours in nn.ModuleList(layer.cbfs).state_dict(prefix=f"{prefix}cbfs.").items():
        theirs = state.pop(name, ours)
        if ours.shape != theirs.shape or not torch.allclose(ours.to(theirs), theirs, atol=1e-6):
            raise ValueError(
                f"{name} differs from the weights of this frozen CBFLayer. Build it with trainable=True to load them, "
                f"or drop the keys under {prefix}cbfs to keep its own."
            )


class CBFLayer(nn.Module):
    """``layer(x, u)`` is the QP's control for states (..., nx) and controls (..., nu), in physical units.

    It is differentiable in u and x. It is the plain QP without the rollout check, so deploy a policy trained through
    it behind `SafetyFilter`. It works on copies of the CBFs, in `cbfs`, and in float32 at least, also under autocast.

    With the closed form, `torch.onnx.export` takes a module that contains it. That graph has no rollout check either.
    It cannot raise, so a row whose input is not finite comes out as NaN.

    Args:
        cbf: A CBF, a `Barrier`, a built-in system's name or a file; or a list of them for one plant.
        solver: "exact", the default, is a closed form for one CBF and a box, and otherwise `SafetyFilter`'s own solver
            on the CPU. "cvxpylayers" needs the extra of that name.
        alpha, margin: Override the stored settings of the QP's row.
        system: Your own system, for a CBF in a file.
        trainable: Make the copies' weights parameters. Otherwise the layer has no parameters, submodules or state,
            so nothing that is done to the model around it reaches them.
    """

    def __init__(
        self,
        cbf: CBFSource | Sequence[CBFSource],
        solver: Literal["exact", "cvxpylayers"] | None = None,
        *,
        alpha: float | None = None,
        margin: float | None = None,
        system: System | None = None,
        trainable: bool = False,
    ) -> None:
        super().__init__()
        members: list[_Member] = []
        self.tunings: list[Tuning] = []
        for source in load_all(cbf, system):
            member = _copy_of(source)
            member.requires_grad_(trainable).zero_grad()
            tuning = member.tuning.but(alpha=alpha, margin=margin)
            listed = zip(members, self.tunings, strict=True)
            if not any(tuning == other_tuning and _are_one(member, other) for other, other_tuning in listed):
                members.append(member)
                self.tunings.append(tuning)
        if members[0].system.body:
            raise ValueError(f"{members[0].system.name} has a body, and the QP knows no obstacles; use SafetyFilter")
        if members[0].system.control_set.is_finite:
            raise ValueError(
                f"{members[0].system.name} has only a few choices, and a choice among them has no gradient. Use "
                "SafetyFilter, or the wrapper's action_masks()."
            )
        if trainable and not any(isinstance(member, CBF) for member in members):
            raise ValueError("a hand-written barrier has no weights to train; leave out trainable=True")
        self.system, self.trainable = members[0].system, trainable
        self.cbfs: Any = nn.ModuleList(members) if trainable else tuple(members)
        self._placed: dict[tuple[torch.device, torch.dtype], _Placed] = {}
        if not trainable:
            self.register_load_state_dict_pre_hook(_accept_same_weights)

        self._has_closed_form = len(members) == 1 and self.system.control_set.is_box
        self.solver = solver or "exact"
        if self.solver not in ("exact", "cvxpylayers"):
            raise ValueError(f'solver must be "exact" or "cvxpylayers", got {solver!r}')
        if self.solver == "cvxpylayers":
            convex.layer_class()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_placed": {}}

    def extra_repr(self) -> str:
        return f"system={self.system.name}, solver={self.solver}, trainable={self.trainable}"

    def forward(self, x: Tensor, u: Tensor, under_way: Tensor | None = None, actuators: Tensor | None = None) -> Tensor:
        """For a plant with a delay or a lag, give the controls under way (..., delay, nu), the oldest first, and what
        the actuators deliver (..., nu). Otherwise they are taken to be at the middle of the control range.
        """
        self._check(x, u)
        kind, dtype = x.device.type, working_dtype(u)
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        placed = self._place(u.device, dtype)
        with torch.autocast(kind, enabled=False) if autocast else contextlib.nullcontext():
            arrival = self._at_arrival(x.to(torch.promote_types(x.dtype, dtype)), under_way, actuators)
            control = self._solve(arrival, u.to(dtype), placed)
            if executors.is_exporting():
                given = x, u, actuators, None if under_way is None else under_way.flatten(-2)
                finite = torch.cat([part for part in given if part is not None], -1).isfinite().all(-1, keepdim=True)
                control = torch.where(finite, control, math.nan)
            # Under autocast, whatever comes next casts for itself.
            return control if autocast else rounded_within(control, u.dtype, placed.low, placed.high)

    def _at_arrival(self, x: Tensor, under_way: Tensor | None, actuators: Tensor | None) -> Tensor:
        """The extended state at which a new control would reach the plant."""
        system, count = self.system.extended, len(self.system.controls)
        for name, given, shape in (
            ("under_way", under_way, (system.errors.delay, count)),
            ("actuators", actuators, (count,)),
        ):
            if given is not None and given.shape != x.shape[:-1] + shape:
                raise ValueError(f"{name} must have shape {(*x.shape[:-1], *shape)}, got {tuple(given.shape)}")
        x = system.extend(x) if actuators is None else torch.cat([x, actuators[..., self.system.lagging].to(x)], -1)
        for step in range(system.errors.delay):
            control = x.new_tensor(system.control_set.middle) if under_way is None else under_way[..., step, :].to(x)
            stepping = system.stepping(self.tunings[0].dt)
            x = executors.stack(*integrator.hold(system.functions("torch"), stepping, x.unbind(-1), control.unbind(-1)))
        return x

    def _check(self, x: Tensor, u: Tensor) -> None:
        if not (isinstance(x, Tensor) and isinstance(u, Tensor) and x.is_floating_point() and u.is_floating_point()):
            raise TypeError("CBFLayer takes floating-point torch tensors; SafetyFilter takes NumPy arrays")
        self.system.region.check_shape(x)
        if u.shape != (expected := (*x.shape[:-1], len(self.system.controls))):
            raise ValueError(
                f"for states of shape {tuple(x.shape)}, u must have shape {expected}, got {tuple(u.shape)}"
            )
        if executors.is_exporting():
            self._check_exportable(u)
        elif x.device.type == "cpu" and not (x.isfinite().all() and u.isfinite().all()):
            raise ValueError(f"the {'control' if x.isfinite().all() else 'state'} is not finite")
        weight = next((part for cbf in self.cbfs for part in cbf.parameters()), None)
        if weight is not None and weight.dtype != working_dtype(weight):
            raise TypeError(
                f"the CBF's weights were cast to {weight.dtype}, which has too few digits for V. Load the CBF again "
                "and keep it in float32: use torch.autocast, or leave out trainable=True."
            )

    def _check_exportable(self, u: Tensor) -> None:
        if self.solver != "exact" or not self._has_closed_form:
            raise ValueError(
                "this CBFLayer calls a solver, which ONNX cannot hold. Only the closed form exports: one CBF, "
                'a box of controls and solver="exact". Otherwise export the policy alone, and run SafetyFilter on it.'
            )
        if u.dtype != working_dtype(u):
            raise TypeError(f"CBFLayer cannot be exported for {u.dtype} controls; give it u.float()")

    def _copied_to(self, device: torch.device, dtype: torch.dtype) -> _Placed:
        controls = self.system.control_set
        with torch.inference_mode(False):
            low, high = (torch.tensor(part, dtype=dtype, device=device) for part in (controls.low, controls.high))
            frozen = () if self.trainable else tuple(copy.deepcopy(cbf).to(dtype).to(device) for cbf in self.cbfs)
        return _Placed(low, high, frozen)

    def _place(self, device: torch.device, dtype: torch.dtype) -> _Placed:
        if executors.is_exporting():
            # In the exporter's own thread, the copies would be placeholders without values.
            with ThreadPoolExecutor(1) as outside:
                return outside.submit(self._copied_to, device, dtype).result()
        if (device, dtype) not in self._placed:
            self._placed[device, dtype] = self._copied_to(device, dtype)
        return self._placed[device, dtype]

    def _solve(self, x: Tensor, u: Tensor, placed: _Placed) -> Tensor:
        low, high, frozen = placed
        middle, half = (high + low) / 2, (high - low) / 2
        members = zip(frozen or self.cbfs, self.tunings, strict=True)
        a, b = zip(*(_inequality(cbf, tuning, x, middle, half) for cbf, tuning in members), strict=True)
        wanted = (u.clamp(low, high) - middle) / half
        if self.solver == "exact" and self._has_closed_form:
            action = solve_qp(wanted, a[0], b[0], -1.0, 1.0)
        else:
            rows = torch.stack(a, -2).reshape(-1, len(a), len(low)), torch.stack(b, -1).reshape(-1, len(b))
            solve = solve_general_qp if self.solver == "exact" else convex.solve_with_cvxpylayers
            action = solve(self.system.control_set, wanted.reshape(-1, len(low)), *rows)
        control = middle + half * action.reshape(u.shape)
        return control.detach().clamp(low, high) + (control - control.detach())
