"""The manual's code and the examples run as they stand, with shorter fits and training."""

import re
import runpy
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from robots import QUICK, TINY
from stable_baselines3 import PPO, SAC

import safegym
from safegym.commands.main import main
from safegym.training import config, grid, sweep

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

STEPPING = {"README.md", "agents.md", "envs.md", "model-error.md", "tutorial.md", "tutorial-drone.md"}
"""The pages that run an agent under the filter."""


def blocks(page):
    """Each code block's line of introduction, language and code."""
    return re.findall(r"(?s)([^\n]*)\n\n```(\w+)\n(.*?)\n```", page.read_text(encoding="utf-8"))


@pytest.fixture
def _shortened(tmp_path, monkeypatch):
    start = safegym.VertexCBFTrainer.__init__

    def start_shorter(self, *given, **settings):
        start(self, *given, **config.merged(settings, TINY if settings.get("maximal") else QUICK, {"progress": False}))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(safegym.VertexCBFTrainer, "__init__", start_shorter)
    monkeypatch.setitem(grid._SIDES, 3, 15)
    # Other processes would not see the shorter fits.
    monkeypatch.setattr(sweep, "_executor", lambda *_: ThreadPoolExecutor(1))
    for algorithm in (PPO, SAC):
        learn = algorithm.learn
        monkeypatch.setattr(algorithm, "learn", lambda self, _, *rest, learn=learn: learn(self, 200, *rest))


@pytest.fixture
def costs(monkeypatch):
    """The cost of every step through a safety wrapper, whoever takes it and whatever becomes of its info."""
    seen = []
    for wrapper in (safegym.CBFSafetyWrapper, safegym.VectorCBFSafetyWrapper):

        def step(self, action, unobserved=wrapper.step):
            *result, info = unobserved(self, action)
            seen.append(np.max(info["episode_cost"]))
            return *result, info

        monkeypatch.setattr(wrapper, "step", step)
    return seen


def run_example(script, arguments, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", [script, *arguments])
        # The examples have a robots.py of their own.
        patch.delitem(sys.modules, "robots")
        patch.syspath_prepend(ROOT / "examples")
        runpy.run_path(str(ROOT / script), run_name="__main__")


def run_command(command, monkeypatch):
    program, *arguments = shlex.split(command.replace("python -m safegym.training.fit", "safegym fit"), comments=True)
    if program == "safegym":
        assert main(arguments + ["--seconds", "1"] * (arguments[0] == "rollout")) == 0, command
    elif program == "python":
        run_example(arguments[0], [*arguments[1:], "--episodes", "1"], monkeypatch)
    else:
        assert program in ("pip", "pytest"), "these two have started this very run"


@pytest.mark.usefixtures("_shortened")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_a_pages_blocks_run_in_order_and_report_no_violation(page, costs, monkeypatch):
    if page.name == "tutorial-drone.md":
        pytest.importorskip("rotorpy")
    scope = {"__name__": __name__}
    for introduction, language, code in blocks(page):
        before = len(costs)
        if saved := re.fullmatch(r"Save this as `(.*)`:", introduction):
            Path(saved[1]).write_text(code, encoding="utf-8")
        if language == "python":
            exec(compile(code, page.name, "exec"), scope)
        elif language in ("sh", "bash"):
            for command in re.split(r"\n|&&", code.strip()):
                run_command(command, monkeypatch)
        assert not any(costs), f"a violation under the filter in:\n{code}"
        if re.search(r"(?s)SafetyWrapper\(.*\.(step|learn)\(|safegym rollout|train_rl\.py", code):
            assert len(costs) > before, f"no filtered step was observed in:\n{code}"
    assert costs or page.name not in STEPPING
    assert page.name != "tutorial.md" or Path("videos/rl-video-episode-0.mp4").stat().st_size > 10_000


def test_the_observer_sees_a_violation_under_the_wrapper(costs):
    env = safegym.CBFSafetyWrapper(safegym.SystemEnv("DoubleIntegrator1D"))
    # Too fast to stop before the wall.
    env.reset(options={"state": [0.99, 1.4]})
    env.step([1.0])
    assert costs == [1.0]


def test_the_control_loop_keeps_a_late_robot_off_the_obstacle():
    class LateRobot:
        state, pending, least = np.array([-3.0, 0.1, 0.0, 0.0]), np.zeros(2), np.inf

        def read_state(self):
            return self.state

        def send(self, control):
            position, velocity = self.state[:2], self.state[2:]
            self.state = np.r_[position + 0.05 * velocity + 0.05**2 / 2 * self.pending, velocity + 0.05 * self.pending]
            self.pending, self.least = control, min(self.least, np.linalg.norm(self.state[:2]) - 1)

    robot, scope = LateRobot(), {}
    exec(blocks(ROOT / "docs/filter.md")[0][2], scope)
    late = {"uncertainty": {"delay": 1}}
    cbf = safegym.VertexCBFTrainer("DoubleIntegrator2D", params=late, dt=0.05, progress=False, **QUICK).fit()
    scope["control_loop"](robot, lambda state: -state[:2] - state[2:], cbf, 300)
    assert 0 < robot.least < 0.6


def test_every_block_is_found_and_links_lead_somewhere():
    for page in PAGES:
        assert page.read_text(encoding="utf-8").count("```") == 2 * len(blocks(page))
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.usefixtures("_shortened")
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("quickstart.py", r"unfiltered: crashed after.*\nfiltered: flew for 60.0 s"),
        ("cvxpy_mpc.py", r"False: least clearance -.*\n.*True: least clearance \+"),
        ("casadi_mpc.py --steps 100", r"plain: least clearance -.*\nterminal V: .*\n.*filter: least clearance \+"),
        ("train_rl.py --steps 2048 --episodes 1 --penalty 0.5", r'"training_violations": 0,'),
        ("train_rl.py --algorithm sac --episodes 1 --no-filter", r'"training_violations": [1-9]'),
        ("train_through_layer.py --iterations 10", r"after:  return \d+\.\d, violations 0"),
        ("pedestrians.py --trials 2", r"True: 0 collisions and 2 arrivals"),
        ("own_robot.py Pendulum --episodes 5", r"random: 0 violations.*\nadversary: 0 violations"),
        ("drone_from_logs.py --episodes 1", r"unfiltered: 1 crashes.*\nfiltered: 0 crashes"),
    ],
    ids=lambda value: value[:30],
)
def test_examples(command, expected, monkeypatch, capsys):
    script, *arguments = command.split()
    if script == "drone_from_logs.py":
        pytest.importorskip("rotorpy")
    run_example(f"examples/{script}", arguments, monkeypatch)
    assert re.search(expected, capsys.readouterr().out)
