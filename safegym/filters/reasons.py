"""From a replayed call to the reason for its status."""

import numpy as np

from safegym.arrays import Floats
from safegym.filters.decision import FALLBACK, PROPOSAL, REVISION
from safegym.filters.explanation import Explanation, Outlook, Reason
from safegym.filters.replay import Replay
from safegym.filters.status import FilterStatus
from safegym.systems import projection

_ROUNDING = 1e-8
"""As a share of a control's range."""


class _Proposal:
    """The call's QP, solved again."""

    def __init__(self, call: Replay) -> None:
        self._call, self._rows, self._set = call, call.inequalities(), call.systems[0].control_set
        problem, self.control = projection.new_problem(self._set.compiled, len(self._rows)), call.wanted.copy()
        problem.inequalities[:] = self._rows
        self.is_feasible = projection.project_rows(self._set.compiled, problem, self.control[None])
        self._allowed = self._set.nearest(call.wanted[None])[0]

    @property
    def is_only_clipped(self) -> bool:
        is_nearest = (abs(self.control - self._allowed) <= _ROUNDING * self._set.half_range).all()
        return bool(is_nearest and (self._allowed != self._call.wanted).any())

    def clipping(self) -> str:
        fault = "none of the choices" if self._set.is_finite else "beyond the limits"
        return f"the control asked for is {fault}, so the nearest allowed one takes its place"

    def inequality(self) -> str:
        slack = self._rows @ np.r_[self._allowed, 1.0]
        index, noun = int(slack.argmin()), "choice" if self._set.is_finite else "control"
        whose = f"the inequality of CBF {index}" if len(slack) > 1 else "the CBF inequality"
        if np.isnan(slack[index]):
            return f"{whose} is not a number here"
        rows = "it" if len(slack) == 1 else "them all"
        mending = f"this is the nearest {noun} that meets {rows}"
        mending = mending if self.is_feasible else f"no {noun} meets {rows}, and this one misses least"
        return f"at V = {self._call.value:.3g}, the {noun} asked for misses {whose} by {-slack[index]:.3g}; {mending}"


def _plain(call: Replay, proposal: _Proposal) -> tuple[Reason, str]:
    if not proposal.is_feasible:
        return Reason.INFEASIBLE, proposal.inequality()
    if not call.value > 0:
        return Reason.OUTSIDE, f"V = {call.value:.3g} is not positive, so the plain QP vouches for nothing here"
    return Reason.OUTSIDE, "the state is outside the domain, so the plain QP vouches for nothing here"


def _refusal(call: Replay, proposal: Floats, status: FilterStatus, kind: int) -> tuple[Reason, str, Outlook]:
    refused, fault = call.refusal(proposal)
    fault = fault or "V is negative here, and a proposal must then keep more room than it would"
    if status == FilterStatus.UNSAFE:
        reason, sequel = Reason.NO_CONTROL, "No other control passed either, and this one loses least"
    elif kind == REVISION:
        reason, sequel = Reason.REVISED, "A revision of it passed"
    elif kind == FALLBACK:
        reason, sequel = Reason.REFUSED, "The backup policy acts"
    else:
        reason, sequel = Reason.RESCUE, "The backup policy did not pass either, but a rescue did"
    return reason, f"the check refused the QP's control, since {fault}. {sequel}", refused


def explain(call: Replay) -> Explanation:
    status, proposal, refused = FilterStatus(call.status), _Proposal(call), None
    system, kind = call.systems[0], call.kind(proposal.control)
    if call.breach >= 0:
        name = system.region.names[call.breach]
        reason, why = Reason.BREACH, f"{name} has moved as the declared uncertainty does not allow, so no check holds"
    elif status == FilterStatus.PASSED:
        reason, why = Reason.PASSED, "the control " + ("passes the check" if call.core.attempts else "solves the QP")
    elif status == FilterStatus.UNSAFE and not call.core.attempts:
        reason, why = _plain(call, proposal)
    elif kind != PROPOSAL or status == FilterStatus.UNSAFE:
        reason, why, refused = _refusal(call, proposal.control, status, kind)
    elif proposal.is_only_clipped:
        reason, why = Reason.CLIPPED, proposal.clipping()
    else:
        reason, why = Reason.INEQUALITY, proposal.inequality()
    return Explanation(
        **vars(call.applied()),
        status=status,
        value=call.value,
        reason=reason,
        why=why + ".",
        wanted=call.wanted,
        refused=refused,
        names=tuple(control.name for control in system.controls),
    )
