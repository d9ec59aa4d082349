"""The manual's code and the examples run as they stand, with shorter fits and training."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from robots import QUICK
from stable_baselines3 import SAC

import safegym
from safegym import cli
from safegym.cbf.storage import shipped_path
from safegym.training import config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"))


@pytest.fixture
def _shortened(tmp_path, monkeypatch):
    start, learn = safegym.VertexCBFTrainer.__init__, SAC.learn
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(SAC, "learn", lambda self, steps, *rest: learn(self, 200, *rest))
    monkeypatch.setattr(
        safegym.VertexCBFTrainer,
        "__init__",
        lambda self, *given, **settings: start(self, *given, **config.merged(QUICK, {"progress": False}, settings)),
    )


def run_page(page):
    scope = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(compile(block, page.name, "exec"), scope)
    return scope


@pytest.mark.usefixtures("_shortened")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_blocks_run_and_report_no_violation(page):
    Path("runs/DoubleIntegrator1D").mkdir(parents=True)
    shutil.copy(shipped_path("DoubleIntegrator1D", False), "runs/DoubleIntegrator1D/cbf.safetensors")
    assert not np.any(run_page(page).get("info", {}).get("episode_cost", 0))
    assert page.name != "tutorial.md" or Path("videos/rl-video-episode-0.mp4").stat().st_size > 10_000


def test_the_control_loop_keeps_a_late_robot_off_the_obstacle():
    class LateRobot:
        state, pending, least = np.array([-3.0, 0.1, 0.0, 0.0]), np.zeros(2), np.inf

        def read_state(self):
            return self.state

        def send(self, control):
            position, velocity = self.state[:2], self.state[2:]
            self.state = np.r_[position + 0.05 * velocity + 0.05**2 / 2 * self.pending, velocity + 0.05 * self.pending]
            self.pending, self.least = control, min(self.least, np.linalg.norm(self.state[:2]) - 1)

    robot = LateRobot()
    run_page(ROOT / "docs/filter.md")["control_loop"](robot, lambda state: -state[:2] - state[2:], 300)
    assert 0 < robot.least < 0.6


def test_commands_parse_and_links_lead_somewhere():
    commands = cli._parsers()[1]
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    used = [shlex.split(line)[1:] for line in lines if line.startswith("safegym ")]
    assert len(used) > 5
    for name, *arguments in used:
        config.read_overrides(commands[name].parse_intermixed_args(arguments).overrides)
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.usefixtures("_shortened")
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("quickstart.py", r"unfiltered: crashed after.*\nfiltered: flew for 60.0 s"),
        ("cvxpy_mpc.py", r"False: least clearance -.*\n.*True: least clearance \+"),
        ("train_rl.py --steps 2048 --episodes 1 --penalty 0.5", r'"training_violations": 0,'),
        ("train_rl.py --algorithm sac --episodes 1 --no-filter", r'"training_violations": [1-9]'),
        ("train_through_layer.py --iterations 10", r"after:  return \d+\.\d, violations 0"),
        ("pedestrians.py --trials 2", r"True: 0 collisions and 2 arrivals"),
        ("own_robot.py Pendulum --episodes 5", r"random: 0 violations.*\nadversary: 0 violations"),
    ],
    ids=lambda value: value[:30],
)
def test_examples(command, expected, monkeypatch, capsys):
    script, *arguments = command.split()
    monkeypatch.setattr(sys, "argv", [script, *arguments])
    # The examples have a robots.py of their own.
    monkeypatch.delitem(sys.modules, "robots")
    monkeypatch.syspath_prepend(ROOT / "examples")
    runpy.run_path(str(ROOT / "examples" / script), run_name="__main__")
    assert re.search(expected, capsys.readouterr().out)
