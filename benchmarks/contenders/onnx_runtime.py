"""ONNX Runtime, which only predicts."""

import functools

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from fastbp_kernels.plan import Array

from ..workloads import Workload
from . import Forms, chunk_sizes, named

OUTPUTS = {"squared_error": "Identity", "logistic": "Sigmoid", "cross_entropy": "Softmax"}


def forms(workload: Workload, task: str, device: str) -> Forms:
    if task != "predict":
        return {}
    X, _, weights, biases = workload.problem()
    functions = [workload.activation.capitalize()] * (len(weights) - 1) + [OUTPUTS[workload.loss]]
    nodes, constants = [], []
    for i, (W, b, function) in enumerate(zip(weights, biases, functions, strict=True)):
        constants += [numpy_helper.from_array(W, f"W{i}"), numpy_helper.from_array(b, f"b{i}")]
        nodes.append(helper.make_node("Gemm", [f"A{i}", f"W{i}", f"b{i}"], [f"Z{i}"], transB=1))
        nodes.append(helper.make_node(function, [f"Z{i}"], [f"A{i + 1}"]))
    kind = helper.np_dtype_to_tensor_dtype(X.dtype)
    first, last = (
        helper.make_tensor_value_info(f"A{i}", kind, ["rows", workload.layers[i]])
        for i in (0, len(weights))
    )
    graph = helper.make_graph(nodes, "network", [first], [last], constants)
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 20)])
    session = onnxruntime.InferenceSession(model.SerializeToString())

    def predict(chunk: int) -> Array:
        if chunk == len(X):
            return session.run(None, {"A0": X})[0]
        starts = range(0, len(X), chunk)
        return np.concatenate([session.run(None, {"A0": X[i : i + chunk]})[0] for i in starts])

    return {
        named("ONNX Runtime", chunk, len(X)): functools.partial(predict, chunk)
        for chunk in chunk_sizes(len(X), device)
    }
