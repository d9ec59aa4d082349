"""The network, its compiled twin and its file."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from robots import Sled

import safegym
from safegym import math as sm
from safegym.cbf import barriers, rollouts, storage
from safegym.cbf.tuning import Tuning
from safegym.codegen.integrator import Stepping
from safegym.codegen.programs import Program
from safegym.evaluation.closed_loop import stress
from safegym.systems import registry
from safegym.training import config

VERSION_1 = Path(__file__).with_name("version_1")
"""Files that release 0.1.0 wrote, and what its filter made of them."""


@pytest.mark.parametrize(
    ("name", "hidden"), [("CartPole", [7]), ("Manipulator3DOF", [32, 50, 64]), ("Quadrotor", [84, 130])]
)
def test_the_compiled_network_matches_autograd_inside_and_outside_the_domain(name, hidden, rng):
    system = safegym.make_system(name)
    cbf = safegym.CBF(system, hidden, 0.5, tuning=None)
    cbf.initialise(torch.Generator().manual_seed(0), 3.0)
    x = 1.3 * system.region.sample(300, rng)
    states = torch.tensor(x, requires_grad=True)
    value = cbf.double()(states)
    (gradient,) = torch.autograd.grad(value.sum(), states)
    expected = value.detach(), (gradient.numpy() * system.f(x)).sum(1), np.einsum("ni,nij->nj", gradient, system.g(x))
    with torch.no_grad():
        routes = barriers.lie(barriers.compile_barrier(cbf), x, len(system.controls)), cbf.lie(states)
    for route in routes:
        for got, wanted in zip(route, expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-4, rtol=1e-4)


def test_compiled_and_torch_rollouts_agree(diff_drive_cbf, rng):
    for cbf in (safegym.load_cbf("LandingRocket"), diff_drive_cbf):
        x = torch.tensor(cbf.system.region.sample(300, rng))
        ours, theirs = (
            roll(cbf, x, Stepping(0.02), 12, 0.05, -0.5, tuple(range(12)))
            for roll in (rollouts.roll_out, rollouts.roll_out_in_torch)
        )
        # Only where two vertices raise V alike, to float32's precision, is the policy open.
        rates = (cbf.lie(theirs.states)[2].detach() @ torch.tensor(cbf.system.vertices).T).sort().values
        is_decided = (rates[..., -1] - rates[..., -2] > 1e-4 * rates[..., -1].abs()).cummin(1).values
        is_clear = is_decided & (ours.clearances > 0)
        assert is_clear.float().mean() > 0.25
        torch.testing.assert_close(ours.states[is_clear], theirs.states[is_clear], atol=2e-3, rtol=0)
        torch.testing.assert_close(ours.clearances[is_clear], theirs.clearances[is_clear], atol=2e-3, rtol=0)
        assert (ours.clearances <= theirs.clearances + 2e-3)[is_decided].all()
        assert torch.equal((ours.clearances == -0.5)[is_decided], (theirs.clearances == -0.5)[is_decided])


def test_a_state_that_is_not_finite_leaves_the_other_rows_alone(rng):
    cbf = safegym.load_cbf("CartPole")
    barrier, x = barriers.compile_barrier(cbf), cbf.system.region.sample(40, rng)
    clean = barriers.lie(barrier, x, 1)
    x[0] = np.nan
    for spoiled, expected in zip(barriers.lie(barrier, x, 1), clean, strict=True):
        np.testing.assert_array_equal(spoiled[1:], expected[1:])


def test_v_ignores_states_that_cannot_matter(rng):
    cbf = safegym.load_cbf("Quadrotor")
    x = torch.tensor(cbf.system.region.sample(50, rng), dtype=torch.float32)
    moved = x.clone()
    moved[:, [2, 9]], moved[:, 3:7] = 100.0, -x[:, 3:7]
    torch.testing.assert_close(cbf(moved), cbf(x))


def test_every_shipped_file_loads_within_the_size_budget():
    files = list(storage.SHIPPED.iterdir())
    assert sum(file.stat().st_size for file in files) < 5e6
    for name in registry.NAMES:
        assert safegym.load_cbf(name).tuning.holds is True
    for name in registry.BENCHMARK:
        assert safegym.load_cbf(name, maximal=True).recipe["maximal"] is True


def test_a_users_cbf_round_trips_and_needs_its_own_system(sled_cbf, tmp_path):
    path, x = tmp_path / "new folder" / "sled.safetensors", torch.rand(20, 2)
    sled_cbf.save(path)
    loaded = safegym.load_cbf(path, system=Sled())
    assert torch.equal(loaded(x), sled_cbf(x))
    assert (loaded.tuning, loaded.recipe) == (sled_cbf.tuning, sled_cbf.recipe)
    with pytest.raises(ValueError, match=r"pass system=Sled\(\)"):
        safegym.load_cbf(path)
    with pytest.raises(ValueError, match=r"mass is 2\.0, not 1\.0"):
        safegym.load_cbf(path, system=Sled(mass=2.0))
    with pytest.raises(ValueError, match="drift f differs"):
        safegym.load_cbf(path, system=type("Sled", (Sled,), {"dynamics": lambda self, x, u: (x.v, u.force - x.v)})())


def test_a_built_in_system_is_rebuilt_with_its_settings(tmp_path):
    params = {
        "speed": 2.0,
        "domain": {"px": (-9, 9)},
        "constraints": [{"kind": "circle", "center": [1, 0], "radius": 2}],
    }
    cbf = safegym.CBF(safegym.make_system("DubinsCar", params), [8], 1.0, safegym.load_cbf("DubinsCar").tuning)
    cbf.save(tmp_path / "cbf.safetensors")
    x = torch.randn(20, 3)
    assert torch.equal(safegym.load_cbf(tmp_path)(x), cbf(x))


def with_metadata(content, **changes):
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return safetensors.numpy.save(safetensors.numpy.load(content), header["__metadata__"] | changes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda content: content[:-100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"just some text\n" * 9, "not a CBF file"),
        (lambda content: safetensors.numpy.save({"w": np.zeros(2)}), "not a safegym CBF"),
        (lambda content: with_metadata(content, version="3"), "upgrade safegym"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
    ],
)
def test_a_bad_file_is_refused_by_name(spoil, message, tmp_path):
    (tmp_path / "bad").write_bytes(spoil(storage.shipped_path("DubinsCar", False).read_bytes()))
    with pytest.raises(ValueError, match=f"bad.*{message}"):
        safegym.load_cbf(tmp_path / "bad")


@pytest.mark.parametrize(
    ("source", "message"), [("DubinCar", "did you mean 'DubinsCar'"), ("a/b.safetensors", "no such")]
)
def test_a_missing_cbf_is_named(source, message):
    with pytest.raises(ValueError, match=message):
        safegym.load_cbf(source)


def test_the_inputs_come_from_the_file_and_not_from_the_rule_that_chose_them(sled_cbf, tmp_path):
    system = sled_cbf.system
    p, v = system.equations.x
    cbf = safegym.CBF(
        system, [8], 1.0, sled_cbf.tuning, inputs=Program.of([p * v, 1 / (2 + p), sm.tanh(v) ** 3], (p, v))
    )
    cbf.save(tmp_path / "own")
    loaded, x = safegym.load_cbf(tmp_path / "own", system=system), torch.rand(20, 2)
    p, v = x.T
    torch.testing.assert_close(loaded.features(x), torch.stack([p * v, 1 / (2 + p), v.tanh() ** 3], 1))
    np.testing.assert_allclose(safegym.SafetyFilter(loaded).values(x.numpy()), cbf(x).detach(), atol=1e-5)


@pytest.mark.parametrize("step", [("__import__", (0,)), ("sin", (1,)), ("sin", (0, 0)), ("state", (2,))], ids=str)
def test_stored_inputs_can_only_compute(step):
    with pytest.raises(ValueError, match="not a known function of earlier steps"):
        Program(states=2, steps=(("state", (0,)), step), results=(1,))


@pytest.mark.parametrize(("name", "system"), [("cbf.safetensors", Sled(mass=1.5)), ("AUV6DoF.safetensors", None)])
def test_a_version_1_file_decides_as_it_did_and_survives_saving(name, system, tmp_path):
    cbf = safegym.load_cbf(VERSION_1 / name, system=system)
    cbf.save(tmp_path / name)
    again = safegym.load_cbf(tmp_path / name, system=system)
    assert (again.tuning, again.recipe, again.tuning.holds) == (cbf.tuning, cbf.recipe, True)
    for safety in map(safegym.SafetyFilter, (cbf, again)):
        for then in json.loads((VERSION_1 / "decisions.json").read_bytes())[name]:
            control, status, value = safety(then["x"], then["u"])
            assert (status, value) == (then["status"], pytest.approx(then["value"], abs=1e-5))
            assert control == pytest.approx(then["control"], abs=1e-2)


def test_a_version_1_floor_becomes_a_clearance_on_which_admission_and_status_agree():
    stored = {"dt": 0.05, "horizon": 4, "reserve": 0.05, "alpha": 4, "margin": 0.039, "clearance": 0.01, "holds": True}
    cbf = safegym.load_cbf("DoubleIntegrator1D")
    cbf.tuning = Tuning(**stored, trust=0.035, dwell=0.2, certain=0.035, floor=0.2)
    safety = safegym.SafetyFilter(cbf)
    assert cbf.tuning.holds is None
    assert safety.admits([[0.7, 0.0], [0.91, 0.0]]).tolist() == [True, False]
    assert safety([0.91, 0.0], [-0.5]).status == safegym.FilterStatus.UNSAFE


def test_a_version_1_files_backup_holds_against_hostile_agents(rng):
    assert stress(safegym.SafetyFilter(VERSION_1 / "cbf.safetensors", system=Sled(mass=1.5)), 30, rng).holds


def test_a_version_1_recipe_keeps_every_setting():
    stored = config.read_file(VERSION_1 / "config.yaml")
    recipe = safegym.VertexCBFTrainer(Sled(), VERSION_1 / "config.yaml").recipe.model_dump(mode="json")
    del stored["validation"]["floor"]
    assert config.merged(recipe, stored) == recipe


def test_changed_weights_lose_the_mark_and_the_trust_in_v(tmp_path):
    cbf = safegym.load_cbf("DoubleIntegrator1D")
    assert copy.deepcopy(cbf).double().tuning.holds is True
    doomed = [0.5, 0.9]
    with torch.no_grad():
        cbf.layers[-1].bias -= 5.0
    assert cbf(torch.tensor(doomed)) > safegym.load_cbf("DoubleIntegrator1D").tuning.certain
    cbf.save(tmp_path / "changed")
    for changed in (cbf, safegym.load_cbf(tmp_path / "changed")):
        assert changed.tuning.holds is None
        assert not safegym.SafetyFilter(changed).admits(doomed)


@pytest.mark.parametrize("count", [3, 400])
def test_rollouts_do_not_see_what_happens_to_the_weights_meanwhile(count, rng):
    cbf, stepping = safegym.load_cbf("DubinsCar", maximal=True), Stepping(0.02)
    starts = torch.tensor(cbf.system.region.sample(count, rng), dtype=torch.float32)

    def clearances(**options):
        return rollouts.roll_out(cbf, starts, stepping, 100, 0.0, -9.0, **options).clearances

    before = clearances()
    assert torch.equal(clearances(meanwhile=lambda: cbf.initialise(torch.Generator(), 30.0)), before)
    assert not torch.equal(clearances(), before)
