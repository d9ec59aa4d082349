"""All of a CBF's figures, as data and as text."""

import dataclasses
from typing import Any

import numpy as np

from safegym.cbf.frozen import FrozenCBF
from safegym.cbf.network import CBF
from safegym.evaluation.closed_loop import ClosedLoop
from safegym.evaluation.ground_truth import SafeSet, iou
from safegym.evaluation.validation import CONFIDENCE, validate


def measure(
    cbf: CBF | FrozenCBF,
    rng: np.random.Generator,
    truth: SafeSet | None,
    closed_loop: ClosedLoop | None,
    samples: int | None = None,
) -> dict[str, Any]:
    """The paper's metrics on fresh samples, by the protocol in the CBF's recipe."""
    metrics = dataclasses.asdict(validate(cbf, rng, samples))
    if truth is not None:
        metrics["iou"] = iou(cbf, truth)
    if closed_loop is not None:
        metrics["closed_loop"] = dataclasses.asdict(closed_loop) | {
            "holds": closed_loop.holds,
            "fault": closed_loop.fault,
        }
    return metrics


def summary(metrics: dict[str, Any]) -> str:
    lines = [
        f"false-safe rate    {metrics['false_safe_rate']:.3%}  (below {metrics['false_safe_bound']:.3%} with "
        f"{CONFIDENCE:.0%} confidence, from {metrics['rollouts']} rollouts)",
        f"false-unsafe rate  {metrics['false_unsafe_rate']:.2%}",
        f"effective volume   {metrics['effective_volume']:.4f}",
    ]
    if "iou" in metrics:
        lines.append(f"IoU with the truth {metrics['iou']:.2%}")
    if alone := metrics.get("barrier"):
        lines += [
            f"of the states with h > 0, {alone['outside_constraint']:.2%} violate the constraint, and at "
            f"{alone['infeasible']:.2%} no control meets the inequality",
            f"the plain QP had {alone['violations']} violations in {alone['episodes']} hostile episodes",
        ]
    if loop := metrics.get("closed_loop"):
        verdict = "holds" if loop["holds"] else "DOES NOT HOLD"
        lines.append(
            f"the filter {verdict}: {sum(loop['violations'].values())} violations "
            f"in {loop['episodes']} hostile episodes; admits {loop['admitted_volume']:.1%} of the domain, passes "
            f"{loop['passing_share']:.0%} of random controls, ran its backup on {loop['backup_share']:.1%} of steps"
        )
        lines += [f"the cause: {loop['fault']}"] if loop.get("fault") else []
    return "\n".join(lines)
