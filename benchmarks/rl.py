"""The RL table and figure of docs/agents.md. Finished runs are kept in runs/rl and not repeated."""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from timing import table

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from train_rl import train

RUNS = {
    ("InvertedPendulum", "ppo"): 100_000,
    ("DoubleIntegrator2D", "ppo"): 200_000,
    ("Quadrotor", "ppo"): 600_000,
    ("InvertedPendulum", "sac"): 20_000,
    ("DoubleIntegrator1D", "sac"): 20_000,
    ("VerticalDrone2D", "sac"): 20_000,
}
MODES = {"unfiltered": {"filtered": False}, "filtered": {}, "filtered, penalty 0.5": {"penalty": 0.5}}
WITH_PENALTY = {("InvertedPendulum", "ppo"), ("DoubleIntegrator2D", "ppo")}


def result(name, algorithm, mode):
    path = Path("runs/rl", f"{name}-{algorithm}-{list(MODES).index(mode)}.json")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(train(name, algorithm, RUNS[name, algorithm], **MODES[mode])))
    return json.loads(path.read_text())


if __name__ == "__main__":
    figure = Figure((15, 4.8), layout="constrained")
    row = table(
        "Env", "algorithm", "steps", "trained", "violations in training", "final return", "violations of 20, run bare"
    )
    for (returns, violations), (name, algorithm) in zip(
        figure.subplots(2, len(RUNS), sharex="col").T, RUNS, strict=True
    ):
        for mode in list(MODES)[: 3 if (name, algorithm) in WITH_PENALTY else 2]:
            run = result(name, algorithm, mode)
            final = run["without_filter" if mode == "unfiltered" else "with_filter"]["return"]
            steps, totals, costs = np.array(run["episodes"]).T
            row(
                name,
                algorithm.upper(),
                f"{RUNS[name, algorithm]:,}",
                mode,
                run["training_violations"],
                final,
                run["without_filter"]["violations"],
            )
            window = np.ones(max(1, len(steps) // 25))
            returns.plot(steps[len(window) - 1 :] / 1e3, np.convolve(totals, window / len(window), "valid"), label=mode)
            violations.plot(steps / 1e3, costs.cumsum())
        returns.set_title(f"{algorithm.upper()}, {name}", fontsize=10)
        violations.set_xlabel("thousand steps")
    figure.axes[0].set_ylabel("return")
    figure.axes[len(RUNS)].set_ylabel("cumulative violations")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(Path(__file__).parents[1] / "docs/images/rl.png", dpi=90)
