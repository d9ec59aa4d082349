"""The table of docs/results.md: the shipped maximal CBFs beside the paper's. python benchmarks/results.py [NAME ...]"""

import sys

import numpy as np
from timing import table

import safegym
from safegym.systems import registry
from safegym.training import evaluation, ground_truth

# Derajić, Bernhard and Hönig (CoRL 2026), scheme VRCD: false-safe %, false-unsafe %, effective volume, IoU %.
PAPER = {
    "InvertedPendulum": ("0.00", "1.11", "0.22", "96.39"),
    "DoubleIntegrator1D": ("0.00", "1.18", "0.41", "98.10"),
    "VerticalDrone2D": ("0.00", "1.88", "0.58", "98.48"),
    "DubinsCar": ("0.04", "2.25", "0.93", "99.80"),
    "DoubleIntegrator2D": ("0.03", "3.42", "0.93", "99.64"),
    "KinematicBicycle": ("1.16", "5.03", "0.91", "99.59"),
    "CartPole": ("0.16", "2.64", "0.32", "93.38"),
    "DynamicUnicycle": ("0.23", "6.49", "0.93", ""),
    "RelativeUnicycle": ("0.16", "2.35", "0.93", ""),
    "DoubleIntegrator3D": ("0.00", "10.60", "0.97", ""),
    "Manipulator3DOF": ("0.43", "5.68", "0.66", ""),
    "LandingRocket": ("1.17", "5.95", "0.24", ""),
    "QuadrupedTrunk": ("0.07", "3.14", "0.07", ""),
    "AUV6DoF": ("1.00", "2.27", "0.36", ""),
    "Quadrotor": ("1.07", "10.10", "0.91", ""),
}

row = table("System", "false-safe %", "its 99% bound", "false-unsafe %", "effective volume", "IoU %")
for name in sys.argv[1:] or registry.BENCHMARK:
    cbf = safegym.load_cbf(name, maximal=True)
    ours = evaluation.measure(
        cbf, np.random.default_rng(0), ground_truth.true_set(cbf.system, cbf.tuning.horizon), None, 20_000
    )
    false_safe, false_unsafe, volume, iou = PAPER[name]
    row(
        name,
        f"{100 * ours['false_safe_rate']:.3f} ({false_safe})",
        f"{100 * ours['false_safe_bound']:.3f}",
        f"{100 * ours['false_unsafe_rate']:.2f} ({false_unsafe})",
        f"{ours['effective_volume']:.3f} ({volume})",
        f"{100 * ours['iou']:.2f} ({iou})" if iou else "",
    )
