import numpy as np
import pytest
from hypothesis import given

import fastbp

from .. import blocks, exported
from ..helpers import HEADS, Case, assert_close

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

CLIPPED = fastbp.Activation(
    lambda xp, z: xp.where(z != 0, xp.minimum(z, 1), 0), lambda xp, z, a: z <= 1
)
CASES = [
    Case(activation=output, output=output) for loss, output in HEADS if loss == "squared_error"
]
CASES += [Case(loss="cross_entropy"), Case(activation=CLIPPED)]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.activation}-{case.loss}")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_onnx_runtime_gives_what_predict_does(tmp_path, case, dtype):
    network, path = case.network("numba", dtype), tmp_path / "network.onnx"
    fastbp.onnx.export(network, path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for rows in (1, 50):
        X = np.random.default_rng(0).standard_normal((rows, 5)).astype(dtype)
        assert_close(session.run(["A"], {"X": X})[0], network.predict(X), 1e-5)


@given(exported.networks())
def test_blocks_and_parts_of_networks(tmp_path, network):
    fastbp.onnx.export(network, path := tmp_path / "network.onnx")
    onnx.checker.check_model(path, full_check=True)
    X = blocks.rows(9, 5).astype(np.float64)
    (A,) = onnxruntime.InferenceSession(path).run(["A"], {"X": X})
    assert_close(A, network.predict(X), 1e-5)


def test_what_runtimes_fuse_stays_native(tmp_path):
    network = fastbp.Network([2, 3, 3, 3, 2], ["relu", "tanh", "sigmoid"], "cross_entropy")
    fastbp.onnx.export(network, path := tmp_path / "network.onnx")
    operators = [node.op_type for node in onnx.load(path).graph.node]
    assert operators[:-1:2] == ["Gemm"] * 4
    assert operators[1::2] == ["Relu", "Tanh", "Sigmoid", "Softmax"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_ensemble_gives_the_mean_of_the_members_that_did_not_diverge(tmp_path, dtype):
    (X, y), path = Case().data(), tmp_path / "ensemble.onnx"
    network = fastbp.Network([fastbp.Scaled(X), 6, fastbp.Residual(4), 3], seed=0, dtype=dtype)
    ensemble = fastbp.Ensemble(network, 3)
    ensemble.fit(X, y, optimizer=[fastbp.SGD(1e30), fastbp.Adam(), fastbp.Adam()])
    fastbp.onnx.export(ensemble, path)
    onnx.checker.check_model(path, full_check=True)
    (A,) = onnxruntime.InferenceSession(path).run(["A"], {"X": X.astype(dtype)})
    assert_close(A, ensemble.predict(X, each=True)[1:].mean(axis=0), 1e-5)
