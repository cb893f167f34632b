"""Formula blocks, constants and bounded grids in ONNX and in PyTorch."""

import pickle

import numpy as np
import pytest

import fastbp
from fastbp import Formula, HashGrid

from .. import blocks
from ..helpers import assert_close
from ..oracle import torch

CONSTANTS = {"ν": 0.5, "μ": 2.0}
FIRST = Formula(lambda xp, row: [xp.sin(row.constants["ν"] * row.x[0]), row.x[0], 2], n_in=1)
HIDDEN = Formula(lambda xp, row: [xp.sqrt(xp.maximum(row.a[0], 0)) * row.constants["ν"], *row.a])
LAST = Formula(lambda xp, row: [row.x[1] * row.a[0] + row.constants["μ"], row.a[1] > 0, row.a[1]])
GRID = HashGrid(2, levels=2, coarsest=2, finest=5, bounds=([-6, -5], 7))
LAYERS = [[FIRST, GRID], 6, HIDDEN, 5, 2, LAST]
X = blocks.rows(2000, 3).astype(np.float64)


def network(layers=LAYERS, dtype="float64"):
    return blocks.network(layers, "tanh", constants=CONSTANTS, backend="numpy", dtype=dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_onnx(tmp_path, dtype):
    onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])
    fastbp.onnx.export(net := network(dtype=dtype), path := tmp_path / "network.onnx")
    onnx.checker.check_model(path, full_check=True)
    rows = np.vstack([X[:9], [[0, -6, 7], [0, 0, 7.1]]]).astype(dtype)
    (A,) = onnxruntime.InferenceSession(path).run(["A"], {"X": rows})
    assert_close(A[:-1], net.predict(rows[:-1]), 1e-5)
    assert np.isnan(A[-1, 0])


@pytest.mark.parametrize("layers", [LAYERS, LAYERS[:-1]])
def test_a_converted_module_has_each_constant_once(layers):
    net, rows = network(layers), np.vstack([X[:9], [[0, -6, 7], [0, -6 - 1e-9, 7 + 1e-9]]])
    module = pickle.loads(pickle.dumps(fastbp.torch.to_module(net)))
    (A := module(inputs := torch.tensor(rows, requires_grad=True))).sum().backward()
    wanted = net.backward(rows, np.ones(A.shape))
    assert_close(A.detach(), net.predict(rows), 1e-12)
    assert_close(inputs.grad, wanted.inputs, 1e-10)
    (gradient,) = (p.grad for name, p in module.named_parameters() if name.endswith("ν"))
    assert_close(gradient[0], wanted.parameters["constants.ν"], 1e-10)


def test_a_long_sum_becomes_a_module():
    net, rows = network([900, Formula(lambda xp, row: [sum(row.a)])]), blocks.rows(3, 900)
    module = fastbp.torch.to_module(net)
    assert_close(module(torch.tensor(rows).double()), rows.sum(axis=1, keepdims=True), 1e-5)


@pytest.mark.parametrize("count", [9, len(X)], ids=["on PyTorch's operations", "fused"])
def test_a_module_of_ours(count):
    net, rows = network(), X[:count]
    module = fastbp.torch.MLP(LAYERS, "tanh", constants=CONSTANTS, dtype=torch.float64)
    assert module.constants.μ.item() == 2
    state = {name: torch.tensor(np.atleast_1d(array)) for name, array in net.parameters.items()}
    module.load_state_dict(state)
    module = pickle.loads(pickle.dumps(module))
    (A := module(torch.tensor(rows))).sum().backward()
    assert_close(A.detach(), net.predict(rows), 1e-12)
    for name, wanted in net.backward(rows, np.ones(A.shape)).parameters.items():
        assert_close(module.get_parameter(name).grad, np.atleast_1d(wanted), 1e-10)


@pytest.mark.filterwarnings("ignore:.*(torch.jit.script|TorchScript)")
def test_formulas_and_lookups_can_be_scripted():
    layers = [[FIRST, GRID, fastbp.Embedding(2, 3)], *LAYERS[1:]]
    module = fastbp.torch.MLP(layers, "tanh", constants=CONSTANTS)
    rows = torch.tensor([[0.5, 1, 2, 1], [0.5, 1, 2, 3]])
    A = torch.jit.script(module)(rows).detach()
    assert_close(A[:1], module(rows[:1]).detach(), 1e-6)
    assert A[1, 0].isnan()


@pytest.mark.parametrize("name", ["lambda", "training"])
def test_a_name_that_a_module_cannot_have_is_refused(name):
    with pytest.raises(ValueError, match="rename the constant"):
        fastbp.torch.MLP([2, 1], constants={name: 1})
