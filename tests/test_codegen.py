"""Generated machine code: its functions, its run-time errors, what it sees between substeps, and its cache."""

import os
import subprocess
import sys

import numpy as np
import pytest
from robots import Sled

import safegym
from safegym import Control, State, System
from safegym import math as sm
from safegym.codegen import cache, integrator
from safegym.codegen.integrator import Stepping
from safegym.systems.constraints import Rectangle
from safegym.systems.plant import compile_plant

FUNCTIONS = "sin", "cos", "tan", "tanh", "exp", "log", "atan"


class Table(System):
    """One Euler step from zero writes each function of `t` into its own state."""

    states = tuple(State(name, 0.1, 1) for name in ("t", *FUNCTIONS))
    controls = (Control("u", -1, 1),)

    def dynamics(self, x, u):
        return u.u, *(getattr(sm, name)(x.t) for name in FUNCTIONS)

    def constraint(self, x):
        return x.t


def test_the_elementary_functions_are_the_c_librarys_at_any_batch_size(rng):
    t = np.r_[rng.uniform(-7, 7, 3000), rng.choice([-1, 1], 3000) * 10 ** rng.uniform(-200, 5, 3000), 0, 1, np.nan]
    plant, start = compile_plant(Table().equations, Stepping(1.0)), np.c_[t, np.zeros((len(t), len(FUNCTIONS)))]
    x = start.copy()
    plant.hold(x, np.zeros((len(t), 1)))
    with np.errstate(all="ignore"):
        for name, column in zip(FUNCTIONS, x.T[1:], strict=True):
            np.testing.assert_allclose(
                column, getattr(np, name)(t), 1e-11 if name == "tan" else 2e-15, 1e-15, err_msg=name
            )
    for count in (1, 2, 9):
        few = start[:count].copy()
        plant.hold(few, np.zeros((count, 1)))
        np.testing.assert_array_equal(few, x[:count])


def test_parameters_and_a_disturbance_given_at_run_time_act_as_if_declared(rng):
    uncertainty = {"parameters": {"pole_mass": (0.3, 0.9), "length": (0.3, 0.9)}, "disturbance": {"omega": 1}}
    system, stepping = safegym.make_system("CartPole", {"uncertainty": uncertainty}), Stepping(0.02, 1, "euler")
    x, u, errors = 0.5 * system.region.sample(3, rng), rng.uniform(-5, 5, (3, 1)), rng.uniform(0.3, 0.9, (3, 3))
    ends, nominal, exact = x.copy(), x.copy(), safegym.make_system("CartPole")
    compile_plant(system.equations, stepping).hold(ends, u, errors)
    compile_plant(system.equations, stepping).hold(nominal, u)
    for row, (mass, length, push) in enumerate(errors):
        other = safegym.make_system("CartPole", {"pole_mass": mass, "length": length})
        expected = x[row] + 0.02 * (other.f(x[row]) + other.g(x[row]) @ u[row] + [0, 0, 0, push])
        np.testing.assert_allclose(ends[row], expected, atol=1e-12)
    np.testing.assert_allclose(nominal.T, integrator.hold(exact.functions("numpy"), stepping, x.T, u.T)[0])


class Runner(System):
    states = (State("px", -3, 3), State("py", -3, 3), State("v", 0, 5))
    controls = (Control("a", -1, 1),)
    dt = 0.05

    def dynamics(self, x, u):
        return x.v, 0, u.a

    def constraint(self, x):
        return Rectangle((0, 0), (0.02, 2))(x)


@pytest.mark.parametrize(
    "wall",
    [
        Runner.constraint,
        lambda self, x: sm.minimum(Runner.constraint(self, x), 0.005),
        lambda self, x: sm.where(abs(x.px) < 0.01, 1 - 2 * sm.where(abs(x.py) < 1, 1, 0), 1),
    ],
    ids=["distance", "capped", "jump"],
)
def test_a_thin_wall_crossed_between_substeps_costs_and_a_near_miss_does_not(wall, rng):
    envs = safegym.SystemVectorEnv(type("Runner", (Runner,), {"constraint": wall})(), num_envs=200)
    beside = np.arange(200) % 2
    envs.reset(options={"state": np.c_[rng.uniform(-0.18, -0.02, 200), 1.002 * beside, np.full(200, 4.0)]})
    np.testing.assert_array_equal(envs.step(np.zeros((200, 1)))[-1]["cost"], 1 - beside)


def test_an_overshoot_that_turns_back_within_a_substep_costs():
    env = safegym.SystemEnv("VerticalDrone2D", dt=0.02)
    speed = 0.005 * (12 + 9.81)
    for gap, cost in ((0.9, 1.0), (1.1, 0.0)):
        env.reset(options={"state": [3 - gap * speed * 0.005 / 2, speed]})
        assert env.step([-1.0])[-1]["cost"] == cost


def test_a_start_range_that_is_not_safe_is_refused():
    env = safegym.SystemEnv("DoubleIntegrator1D", safegym.Task(start={"p": (1.2, 1.3)}))
    with pytest.raises(ValueError, match=r"start range.*1\.2.*not safe"):
        env.reset(seed=0)


STEP = """import safegym
env = safegym.SystemEnv("DoubleIntegrator1D")
env.reset(options={"state": [0, 0]})
print(env.step([1.0])[0][1])"""


def test_damaged_cache_files_are_rebuilt(tmp_path):
    def speed():
        options = {"env": os.environ | {"SAFEGYM_CACHE": str(tmp_path)}, "capture_output": True, "check": True}
        return float(subprocess.run([sys.executable, "-c", STEP], **options).stdout)

    assert speed() == 0.025
    files = list(tmp_path.iterdir())
    assert len(files) >= 2
    for index, file in enumerate(files):
        file.write_bytes(file.read_bytes()[: 1000 * index])
    assert speed() == 0.025
    assert all(file.stat().st_size > 1000 * index for index, file in enumerate(files))


def test_a_cache_that_cannot_be_written_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SAFEGYM_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(OSError, match="set SAFEGYM_CACHE"):
        compile_plant(Sled(mass=1.234).equations, Stepping(0.1))


def test_each_processor_has_its_own_cache_files():
    program = "from safegym.codegen import cache; print(cache.name_for('key'))"
    options = {"env": os.environ | {"NUMBA_CPU_NAME": "generic"}, "capture_output": True, "text": True, "check": True}
    assert subprocess.run([sys.executable, "-c", program], **options).stdout.strip() != cache.name_for("key")
