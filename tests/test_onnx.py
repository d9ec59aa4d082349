"""Exported graphs in onnxruntime, against torch and NumPy."""

import functools
import importlib
import json
import logging
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_cases import ERRORS, Arm, untrained
from hypothesis import example, given
from hypothesis import strategies as st
from robots import DiffDrive
from torch import nn

import safegym
from safegym.codegen import executors
from safegym.export import onnx as export

# onnxruntime reports to its makers unless this is set before it loads.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
Session = importlib.import_module("onnxruntime").InferenceSession

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")
close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
numbers = st.integers(-8000, 8000).map(lambda count: count / 16)
DELICATE = """def f(a, b):
    return logaddexp(a, b), atan2(a, b), a / sqrt(a**2 + 1e-18), a / (-1e-09 - a**2), b / (-b**2 - 1e-09)"""


class Actor(nn.Module):
    def __init__(self, **options):
        super().__init__()
        torch.manual_seed(0)
        cbf = safegym.load_cbf("DoubleIntegrator2D")
        # Where r all but vanishes, so does L_gV, whose sign then still decides the control.
        cbf.layers[-1].bias.data -= 2
        self.policy, self.layer = nn.Linear(4, 2), safegym.CBFLayer(cbf, **options)

    def forward(self, x):
        return self.layer(x, self.policy(x))


class Delicate(nn.Module):
    def forward(self, x):
        return torch.stack(executors.load(DELICATE, "torch").f(*x.unbind(-1)), -1)


@pytest.fixture(scope="module", autouse=True)
def _without_debug_logs():
    """pytest would collect the exporter's trace of every operation, which is slow."""
    logging.disable(logging.DEBUG)
    yield
    logging.disable(logging.NOTSET)


def exported(module, x, **options):
    program = torch.onnx.export(module.eval(), (x,), dynamic_shapes=({0: "batch"},), verbose=False, **options)
    return Session(program.model_proto.SerializeToString())


def test_a_policy_and_its_qp_are_one_graph_for_any_batch(rng):
    actor = Actor()
    session = exported(actor, torch.zeros(1, 4))
    assert session.get_outputs()[0].shape == ["batch", 2]
    x = torch.tensor(actor.layer.system.region.sample(500, rng), dtype=torch.float32)
    # The layer is first called after its export, and must still train.
    expected = actor(x)
    assert torch.autograd.grad(expected.sum(), actor.policy.weight)[0].any()
    assert ((expected - actor.policy(x).clamp(-1, 1)).abs().amax(1) > 0.01).sum() > 20
    for count in (1, 500):
        close(session.run(None, {"x": x[:count].numpy()})[0], expected[:count].detach())
    x[0, 2], x[1, 0] = np.nan, np.inf
    assert np.isnan(session.run(None, {"x": x[:3].numpy()})[0]).tolist() == [[True] * 2, [True] * 2, [False] * 2]


def test_the_files_of_an_uncertain_late_plant_are_torchs_and_describe_themselves(tmp_path, rng):
    cbf = untrained(Arm(uncertainty=ERRORS))
    paths = export.write(cbf, tmp_path / "new")
    assert paths == sorted((tmp_path / "new").iterdir())
    value, qp = map(Session, paths)
    x = cbf.system.extended.region.sample(300, rng).astype(np.float32)
    for ours, theirs in zip(value.run(["V", "LfV", "LgV"], {"x": x}), cbf.lie(torch.tensor(x)), strict=True):
        close(ours, theirs.detach())
    u, under_way, actuators = rng.uniform([-1, -1], [3, 1], (3, 300, 2)).astype(np.float32)
    feed = {"x": x[:, :2], "u": u, "under_way": under_way[:, None], "actuators": actuators}
    expected = safegym.CBFLayer(cbf)(*map(torch.tensor, feed.values())).numpy()
    assert (abs(expected - u).max(1) > 0.01).sum() > 50
    close(qp.run(["control"], feed)[0], expected)

    for session, names in ((value, ["ϕ", "speed", "torque_actuator"]), (qp, ["ϕ", "speed"])):
        meta = session.get_modelmeta()
        text = meta.custom_metadata_map
        assert json.loads(text["state_names"]) == names
        assert json.loads(text["state_units"])[:2] + json.loads(text["control_units"]) == ["rad", "rad/s", "N·m", "N"]
        assert "no rollout check" in text["warning"] and "no rollout check" in meta.description
    assert not any(os.fsencode(Path(safegym.__file__).parent) in path.read_bytes() for path in paths)


@pytest.fixture(scope="module")
def delicate():
    return exported(Delicate(), torch.zeros(2, 2))


@given(numbers, numbers)
@example(0.0, 0.0)
@example(0.0, -1.0)
@example(-1.0, 0.0)
@example(500.0, -500.0)
def test_large_exponents_branch_cuts_and_small_terms_survive(delicate, a, b):
    close(delicate.run(None, {"x": np.float32([[a, b]])})[0][0], executors.load(DELICATE, "numpy").f(a, b))


@pytest.mark.parametrize("name", ["DubinsCar", "Quadrotor"])
def test_the_written_out_slope_is_autograds(name, rng):
    cbf = safegym.load_cbf(name).double()
    x = torch.tensor(cbf.system.region.sample(100, rng), requires_grad=True)
    (gradient,) = torch.autograd.grad(cbf(x).sum(), x)
    _, drift, gains = cbf.lie(x)
    torch.testing.assert_close(drift, (gradient * cbf.system.f(x)).sum(1))
    torch.testing.assert_close(gains, (gradient[..., None] * cbf.system.g(x)).sum(1))


def test_other_layers_are_refused():
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"give it u\.float"):
        exported(Actor().half(), torch.zeros(2, 4).half())
    pytest.importorskip("cvxpylayers")
    with pytest.raises(torch.onnx.OnnxExporterError, match="Only the closed form exports"):
        exported(Actor(solver="cvxpylayers"), torch.zeros(2, 4))


def test_a_failure_leaves_no_file_and_a_polytope_no_qp(tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_value_graph", lambda _: b"V")
    monkeypatch.setattr(export, "_qp_graph", lambda _: None)
    with pytest.raises(TypeError):
        export.write("DubinsCar", tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.warns(UserWarning, match="not a box"):
        (path,) = export.write(untrained(DiffDrive()), tmp_path)
    with pytest.raises(ValueError, match="is a file; give a folder"):
        export.write("DubinsCar", path)


@pytest.mark.parametrize("missing", ["onnx", "onnxscript"])
def test_a_missing_extra_is_named(missing, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.delitem(sys.modules, "safegym.export.onnx")
    with pytest.raises(ImportError, match="onnx extra"):
        importlib.import_module("safegym.export.onnx")
