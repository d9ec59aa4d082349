"""``safegym export --to onnx``, and graphs in float64."""

import importlib

import numpy as np
import pytest
import torch

import safegym
from safegym.codegen import executors
from safegym.commands.main import main

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")
# conftest.py has turned its telemetry off.
Session = importlib.import_module("onnxruntime").InferenceSession


def test_float64_files_have_torchs_digits(tmp_path, rng, capsys):
    assert main(["export", "InvertedPendulum", "--to", "onnx", "--float64", "--out", str(tmp_path)]) == 0
    assert "no rollout check" in capsys.readouterr().out
    cbf, (value, qp) = safegym.load_cbf("InvertedPendulum").double(), map(Session, sorted(tmp_path.iterdir()))
    x, u = cbf.system.region.sample(300, rng), rng.normal(size=(300, 1))
    expected = *cbf.lie(torch.tensor(x)), safegym.CBFLayer(cbf)(torch.tensor(x), torch.tensor(u))
    for ours, theirs in zip(value.run(None, {"x": x}) + qp.run(None, {"x": x, "u": u}), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), rtol=0, atol=1e-8)


def test_tangents_in_float64():
    source = "def f(a, b):\n    return tan(a), atan(a), atan2(a, b)"

    class Tangents(torch.nn.Module):
        def forward(self, x):
            return executors.load(source, "torch").f(*x)

    x = np.array([[0.0, 1e-9, 0.3, -1.5, 40.0, 1.0], [1.0, 1.0, 2.0, 0.1, 1e-320, 0.0]])
    program = torch.onnx.export(Tangents().eval(), (torch.tensor(x),), verbose=False)
    results = Session(program.model_proto.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(results, executors.load(source, "numpy").f(*x), rtol=1e-13)
