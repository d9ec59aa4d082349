"""A filter with declared errors, against a plant that is simulated here in closed form."""

import copy
import dataclasses
import json
import pickle
import shutil
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from robots import QUICK, TINY, Sled

import safegym
from safegym import CBFSafetyWrapper, ControlLoop, FilterStatus, SafetyFilter, VectorCBFSafetyWrapper
from safegym.commands.main import main
from safegym.training import margins

DT, DELAY, LAG, NOISE = 0.05, 2, 0.1, 0.004
ERRORS = {
    "parameters": {"mass": (0.9, 1.2)},
    "actuators": 0.1,
    "disturbance": {"v": 0.03},
    "noise": {"p": NOISE, "v": NOISE},
    "delay": DELAY,
    "lag": LAG,
}
SYSTEM = Sled(uncertainty=ERRORS)


class RealSleds:
    """Each period is solved exactly, with the force that the actuator delivers decaying towards its command."""

    def __init__(self, x, mass=1.0, offset=0.0, push=0.0):
        self.x, self.mass, self.offset, self.push = np.array(x, float, ndmin=2), mass, offset, push
        self.force = np.zeros(len(self.x))
        self.under_way = deque([self.force] * DELAY)

    def step(self, control):
        self.under_way.append(np.ravel(control))
        command, (p, v), faded = self.under_way.popleft(), self.x.T, 1 - np.exp(-DT / LAG)
        steady, passing = (command + self.offset) / self.mass + self.push, (self.force - command) / self.mass
        p = p + v * DT + steady * DT**2 / 2 + passing * LAG * (DT - LAG * faded)
        self.x = np.c_[p, v + steady * DT + passing * LAG * faded]
        self.force = self.force + faded * (command - self.force)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """The CBF, and its checkpoint as it was before the last two rounds."""
    folder, trainer = tmp_path_factory.mktemp("fit"), safegym.VertexCBFTrainer(SYSTEM, progress=False, **QUICK)
    run_stage = trainer._run_stage

    def run_and_keep(stage, stages):
        if stage == stages + QUICK["refine"]["rounds"] - 2:
            shutil.copy(folder / "whole.pt", folder / "part.pt")
        run_stage(stage, stages)

    trainer._run_stage = run_and_keep
    return trainer.fit(folder / "whole.pt"), folder / "part.pt"


@pytest.fixture(scope="module")
def cbf(fitted):
    return fitted[0]


@pytest.fixture(scope="module")
def safety(cbf):
    return SafetyFilter(cbf)


def test_a_crash_beyond_the_horizon_is_not_admitted(cbf):
    frozen = cbf.frozen()
    myopic = SafetyFilter(dataclasses.replace(frozen, tuning=frozen.tuning.but(horizon=4 * DT)))
    # The first is over 0.3 s from the wall, and needs at least 0.36 m to stop.
    assert myopic.admits([[0.7, 0.6], [0.5, 0.0]]).tolist() == [False, True]


def test_a_failed_test_adds_errors_that_push_either_way(cbf, rng, monkeypatch):
    tuned, real = copy.deepcopy(cbf), margins._test
    faults = iter([{"adversary": 1}])

    def fail_once(*arguments):
        result = real(*arguments)
        return dataclasses.replace(result, violations=next(faults, result.violations))

    monkeypatch.setattr(margins, "_test", fail_once)
    assert margins.tune(tuned, SYSTEM.extended.region.sample(2000, rng), 10, rng, lambda: None).holds
    *kept, one, other = tuned.policy.scenarios
    assert tuple(kept) == cbf.policy.scenarios
    assert np.any(one) and np.array_equal(one, np.negative(other))


def test_a_robust_filter_holds_where_the_exact_one_crashes(safety, sled_cbf, rng):
    x = SYSTEM.region.sample(300, rng)
    x = x[safety.admits(x)]
    side = rng.choice([-1.0, 1.0], (len(x), 1))

    def furthest(call):
        # Heavy, pushed towards the wall, and seen further from it and slower than it is.
        sleds, reached = RealSleds(x + NOISE * side, 1.2, 0.05 * side[:, 0], 0.03 * side[:, 0]), 0.0
        statuses = set()
        for _ in range(250):
            control, status, _ = call(sleds.x - NOISE * side, 0.5 * side)
            sleds.step(control)
            reached, statuses = np.maximum(reached, abs(sleds.x[:, 0])), statuses | set(status.tolist())
        return reached, statuses

    reached, statuses = furthest(ControlLoop(safety, len(x)))
    assert len(x) > 80 and FilterStatus.UNSAFE not in statuses
    assert 0.8 < reached.min() <= reached.max() < 1
    assert (furthest(SafetyFilter(sled_cbf))[0] > 1).mean() > 0.5


@settings(max_examples=20)
@given(
    mass=st.floats(0.9, 1.2),
    errors=st.lists(st.tuples(*[st.sampled_from([-1.0, 1.0, 0.0])] * 5), min_size=1, max_size=6),
    hold=st.integers(1, 60),
)
def test_within_its_bounds_the_plant_is_safe_and_the_watch_is_silent(safety, mass, errors, hold):
    loop, sled = ControlLoop(safety), RealSleds([0.4, 0.2], mass)
    for step in range(150):
        force, offset, push, *noise = errors[step // hold % len(errors)]
        sled.offset, sled.push = 0.05 * offset, 0.03 * push
        control, status, _ = loop(sled.x[0] + NOISE * np.array(noise), [0.5 * force])
        sled.step(control)
        assert (loop.breach, status != FilterStatus.UNSAFE, abs(sled.x[0, 0]) < 1) == ("", True, True)


def test_the_loop_decides_at_the_state_that_its_control_will_meet(safety, cbf, rng):
    loop, sled, values, states = ControlLoop(safety), RealSleds([0.3, 0.2]), [], []
    for force in rng.uniform(-0.2, 0.5, 20).repeat(4):
        states.append([*sled.x[0], *sled.force])
        control, _, value = loop(sled.x[0], [force])
        values.append(value)
        sled.step(control)
    truth = cbf(torch.tensor(states)).detach().numpy()
    np.testing.assert_allclose(values[:-DELAY], truth[DELAY:], atol=1e-4)
    assert abs(values - truth).max() > 0.02


def test_what_is_under_way_may_be_given_to_a_reset_to_values_and_to_the_layer(safety, cbf):
    x, under_way, actuators = [0.45, 0.35], [[0.5], [-0.2]], [0.4]
    sled, loop = RealSleds(x), ControlLoop(safety)
    sled.force, sled.under_way = np.array(actuators), deque(np.array(under_way))
    sled.step(0.0), sled.step(0.0)
    value, drift, gain = (part.item() for part in cbf.lie(torch.tensor([*sled.x[0], *sled.force])))
    loop.reset(under_way, actuators)
    assert [loop(x, [0.0]).value, safety.values(x, under_way, actuators)] == pytest.approx([value] * 2, abs=1e-4)
    assert abs(safety.values(x) - value) > 0.005

    # This gain makes the inequality an equation at a force of 0.1.
    alpha = -(drift + 0.1 * gain) / value
    arguments = (torch.tensor(part, dtype=torch.float64) for part in (x, [0.5], under_way, actuators))
    assert safegym.CBFLayer(cbf, alpha=alpha, margin=0.0)(*arguments).item() == pytest.approx(0.1, abs=2e-3)


def test_a_loop_for_several_plants_equals_one_for_each_and_a_bad_call_changes_nothing(safety, rng):
    together, alone = ControlLoop(safety, 3), [ControlLoop(safety) for _ in range(3)]
    sleds = RealSleds([[0.5, 0.3], [-0.5, -0.3], [0.0, 0.0]])
    for step in range(40):
        wanted = rng.uniform(-0.5, 0.5, (3, 1))
        if step == 10:
            with pytest.raises(ValueError, match="not finite"):
                together(sleds.x, wanted * [[1], [1], [np.nan]])
            with pytest.raises(ValueError, match="not finite"):
                alone[0](sleds.x[0], [np.nan])
            alone[1] = pickle.loads(pickle.dumps(alone[1]))
        if step == 20:
            together.reset(rows=[2]), alone[2].reset()
        result = together(sleds.x, wanted)
        expected = [loop(x, u) for loop, x, u in zip(alone, sleds.x, wanted, strict=True)]
        for got, reference in zip(result, zip(*expected, strict=True), strict=True):
            np.testing.assert_allclose(got, reference, atol=1e-6)
        sleds.step(result.control)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda safety: safety([0.0, 0.0], [0.0]), "ControlLoop"),
        (lambda safety: ControlLoop(safety.cbf), "takes a SafetyFilter"),
        (lambda safety: ControlLoop(safety, 0), "at least 1"),
        (lambda safety: ControlLoop(safety, 2)(np.zeros((3, 2)), np.zeros((3, 1))), "for 2 .* got 3"),
        (lambda safety: ControlLoop(safety).reset(np.zeros((3, 1))), "under_way must have shape"),
        (lambda safety: ControlLoop(safety).reset(actuators=[np.nan]), "actuators is not finite"),
        (lambda _: ControlLoop(SafetyFilter("DoubleIntegrator1D")).reset([0.0]), "declares no delay"),
    ],
)
def test_misuse_of_a_loop_is_refused(safety, misuse, message):
    with pytest.raises((ValueError, TypeError), match=message):
        misuse(safety)


@pytest.mark.parametrize(("name", "jump"), [("p", [0.05, 0.0]), ("v", [0.0, -0.05])])
def test_the_watch_names_a_state_that_jumps_and_then_starts_again(safety, name, jump):
    loop, sled, breaches = ControlLoop(safety), RealSleds([0.0, 0.0]), []
    for step in range(10):
        sled.x += np.multiply(jump, step == 5)
        control, status, _ = loop(sled.x[0], [0.1])
        sled.step(control)
        breaches.append(loop.breach)
        assert (status == FilterStatus.UNSAFE) == (step == 5)
    assert breaches == [""] * 5 + [name] + [""] * 4


def test_the_watch_finds_a_lasting_push_that_one_period_hides_in_the_noise(safety):
    loop, sled, breaches = ControlLoop(safety), RealSleds([0.0, 0.0], push=0.15), []
    assert sled.push * DT < 2 * NOISE
    for _ in range(25):
        sled.step(loop(sled.x[0], [0.0]).control)
        breaches.append(loop.breach)
    assert set(breaches) == {"", "v"}


def wrapped(kind, plant, cbf, **options):
    if kind == "single":
        return CBFSafetyWrapper(safegym.SystemEnv(plant), cbf, **options)
    return VectorCBFSafetyWrapper(safegym.SystemVectorEnv(plant, num_envs=4, max_episode_steps=50), cbf, **options)


def pushed(env, steps=200):
    """The breaches that the infos name, and their total cost."""
    infos = [env.reset(seed=0)[1]]
    for step in range(steps):
        *_, terminated, _, info = env.step(env.action_space.high * (1 if step % 100 < 60 else -1))
        infos.append(info)
        assert (np.asarray(info["filter_status"]) == FilterStatus.UNSAFE)[np.asarray(info["breach"] != "")].all()
        if terminated is True:
            break
    return {name for info in infos for name in np.ravel(info["breach"])}, sum(np.sum(info["cost"]) for info in infos)


@pytest.mark.parametrize("kind", ["single", "vector"])
@pytest.mark.parametrize(
    "plant", [SYSTEM, Sled(mass=1.15, uncertainty={"delay": DELAY, "lag": LAG})], ids=["own", "covered"]
)
def test_the_wrappers_take_a_plant_within_the_bounds_and_report_no_breach(kind, plant, cbf, tmp_path):
    cbf.save(tmp_path / "cbf")
    for source in (cbf, tmp_path / "cbf"):
        assert pushed(wrapped(kind, plant, source)) == ({""}, 0)


@pytest.mark.parametrize("kind", ["single", "vector"])
def test_a_plant_beyond_the_bounds_needs_force_and_its_breach_is_reported(kind, cbf):
    heavy = Sled(mass=3.0, uncertainty={"delay": DELAY, "lag": LAG})
    with pytest.raises(ValueError, match=r"mass is 3\.0"):
        wrapped(kind, heavy, cbf)
    assert pushed(wrapped(kind, heavy, cbf, force=True))[0] == {"", "v"}


def test_an_exact_cbf_is_refused_on_an_uncertain_plant(sled_cbf):
    with pytest.raises(ValueError, match=r"uncertainty\.delay is 2, not none"):
        wrapped("single", SYSTEM, sled_cbf)


def test_a_file_keeps_the_opponent_and_knows_its_uncertainty(cbf, safety, tmp_path, rng):
    cbf.save(tmp_path / "cbf")
    loaded, x = safegym.load_cbf(tmp_path / "cbf", system=Sled(uncertainty=ERRORS)), SYSTEM.region.sample(500, rng)
    assert cbf.policy.opponent and loaded.policy.scenarios == cbf.policy.scenarios
    np.testing.assert_equal(loaded.policy.arrays(), cbf.policy.arrays())
    np.testing.assert_array_equal(SafetyFilter(loaded).admits(x), safety.admits(x))
    for change in ({"delay": 1}, {"lag": 0.2}, {"noise": {}}, {"parameters": {"mass": (0.9, 1.3)}}):
        with pytest.raises(ValueError, match=rf"uncertainty\.{next(iter(change))}"):
            safegym.load_cbf(tmp_path / "cbf", system=Sled(uncertainty=ERRORS | change))


def test_a_resumed_fit_ends_as_the_unbroken_one_and_needs_the_same_uncertainty(fitted):
    whole, checkpoint = fitted
    other = dataclasses.replace(SYSTEM, uncertainty=ERRORS | {"actuators": 0.11})
    with pytest.raises(ValueError, match=r"uncertainty\.actuators"):
        safegym.VertexCBFTrainer(other, progress=False, **whole.recipe).fit(checkpoint)
    resumed = safegym.VertexCBFTrainer(SYSTEM, progress=False, **QUICK).fit(checkpoint)
    np.testing.assert_equal(*(each.frozen().arrays() | each.policy.arrays() for each in (resumed, whole)))
    assert (resumed.tuning, resumed.policy.scenarios) == (whole.tuning, whole.policy.scenarios)


def test_the_commands_take_an_uncertainty_from_a_recipe(tmp_path, capsys):
    recipe, run = tmp_path / "recipe.yaml", str(tmp_path / "run")
    errors = {"actuators": 0.1, "noise": {"p": 0.005}, "delay": 1}
    longer = {"train": {"steps": 150}, "refine": {"rounds": 3, "steps": 50, "rollouts": 300}}
    recipe.write_text(json.dumps(TINY | longer | {"env": "DoubleIntegrator1D", "params": {"uncertainty": errors}}))
    assert main(["fit", "--config", str(recipe), "--out", run]) == 0
    assert safegym.load_cbf(run).system.uncertainty == safegym.Uncertainty(**errors)
    assert main(["fit", "--out", run, "--resume"]) == 0
    assert main(["fit", "--out", run, "--resume", "params.uncertainty.delay=2"]) == 2
    assert main(["plot", run, "--out", str(tmp_path / "slice.png")]) == 0
    assert main(["evaluate", run, "--episodes", "3"]) in (0, 1)
    assert "15 hostile episodes" in capsys.readouterr().out
