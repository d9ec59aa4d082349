"""The network, its compiled twin and its file."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
from robots import Sled

import safegym
from safegym.cbf import compiled, rollouts, storage
from safegym.codegen import native
from safegym.codegen.integrator import Stepping
from safegym.systems import registry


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
        routes = compiled.lie(compiled.compile_cbf(cbf), x, len(system.controls)), cbf.lie(states)
    for route in routes:
        for got, wanted in zip(route, expected, strict=True):
            np.testing.assert_allclose(got, wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("stepping", [Stepping(0.02), Stepping(0.05, 2, "rk4")], ids=["best vertex", "damped"])
def test_compiled_and_torch_rollouts_agree(stepping, diff_drive_cbf, rng):
    for cbf in (safegym.load_cbf("LandingRocket"), diff_drive_cbf):
        x = torch.tensor(cbf.system.region.sample(200, rng))
        ours, theirs = (
            roll(cbf, x, stepping, 12, 0.05, -0.5, (0, 5)) for roll in (rollouts.roll_out, rollouts.roll_out_in_torch)
        )
        going = ours.clearances[:, -1] > -0.5
        assert 0 < going.sum() < len(x) or cbf is diff_drive_cbf
        # A slope within rounding of zero may pick another vertex.
        assert ((ours.clearances - theirs.clearances).abs().amax(1) < 1e-3).float().mean() > 0.95
        assert ((ours.states - theirs.states)[going].abs().amax((1, 2)) < 1e-3).float().mean() > 0.95


def test_a_state_that_is_not_finite_leaves_the_other_rows_alone(rng):
    cbf = safegym.load_cbf("CartPole")
    barrier, x = compiled.compile_cbf(cbf), cbf.system.region.sample(40, rng)
    clean = compiled.lie(barrier, x, 1)
    x[0] = np.nan
    for spoiled, expected in zip(compiled.lie(barrier, x, 1), clean, strict=True):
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
        (lambda content: with_metadata(content, version="2"), "upgrade safegym"),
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


def test_derivatives_are_kept_on_disk_for_each_plant_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("SAFEGYM_CACHE", str(tmp_path))
    light, heavy, again = (Sled(mass=mass).equations for mass in (1.0, 2.0, 1.0))
    sources = [native._lie_source(equations) for equations in (light, heavy, again)]
    assert sources == [light.lie_source, heavy.lie_source, light.lie_source]
    assert light.lie_source != heavy.lie_source
    assert "lie_source" not in vars(again)
