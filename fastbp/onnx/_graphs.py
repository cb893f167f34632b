"""Building ONNX graphs: a network's own, and larger ones that have networks inside them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import compose, helper, numpy_helper

from fastbp_kernels.graph import tasks

from .. import Network
from .._adapting import parameters_of, plan_of
from ._operations import OnnxOperations

OPSET, OPSET_WITH_XOR = 17, 18
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 3

MOST_BYTES = 2_000_000_000
"""Protocol buffers hold no more."""


class GraphBuilder:
    """Collects nodes. A value is known by its name, and every input and output is a matrix."""

    def __init__(self, inputs: Mapping[str, tuple[int, int]]) -> None:
        """`inputs` has each one's element type and width. Their names may be any text."""
        self._inputs = [_matrix(name, *each) for name, each in inputs.items()]
        self._outputs: list[Any] = []
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self.first_input = next(iter(inputs))
        self._prefix = "_"
        while any(name.startswith(self._prefix) for name in inputs):
            self._prefix += "_"

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """A node. An operand that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        result = f"{self._prefix}{operator}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [result], result, **attributes))
        return result

    def codes(self, texts: str, codes: Mapping[str, int], default: int) -> str:
        """The integer that each text stands for."""
        return self.add(
            "LabelEncoder",
            texts,
            domain=ML_DOMAIN,
            keys_strings=list(codes),
            values_int64s=list(codes.values()),
            default_int64=default,
        )

    def network(self, network: Network, X: str) -> str:
        """The network's prediction for X."""
        prefix = f"{self._prefix}network{len(self._nodes)}."
        graph = compose.add_prefix_graph(network_graph(network), prefix)
        self._nodes += [helper.make_node("Identity", [X], [f"{prefix}X"]), *graph.node]
        self._constants += graph.initializer
        return f"{prefix}A"

    def output(self, name: str, value: str, width: int, dtype: Any = np.float64) -> None:
        """The name gains an underscore if an input has it."""
        while any(name == each.name for each in self._inputs):
            name += "_"
        self._nodes.append(helper.make_node("Identity", [value], [name]))
        self._outputs.append(_matrix(name, _element(dtype), width))

    def finished(self, name: str) -> Any:
        return helper.make_graph(self._nodes, name, self._inputs, self._outputs, self._constants)

    def _constant(self, value: Any) -> str:
        name = f"{self._prefix}constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def network_graph(network: Network) -> Any:
    plan = plan_of(network)
    operations = OnnxOperations(parameters_of(network), plan.row_dtype != plan.dtype)
    A = operations.run(tasks.prediction(plan), plan.slots)["out"]
    nodes = [*operations.nodes, helper.make_node("Identity", [A.name], ["A"])]
    first = _matrix("X", _element(plan.row_dtype), plan.n_in)
    last = _matrix("A", _element(plan.dtype), plan.n_out)
    return helper.make_graph(nodes, "network", [first], [last], [*operations.constants.values()])


def mean_graph(networks: Sequence[Network]) -> Any:
    plan = plan_of(networks[0])
    graph = GraphBuilder({"X": (_element(plan.row_dtype), plan.n_in)})
    # Dividing first keeps a sum of large predictions from overflowing.
    count = np.array(len(networks), plan.dtype)
    shares = [graph.add("Div", graph.network(network, "X"), count) for network in networks]
    graph.output("A", graph.add("Sum", *shares), plan.n_out, plan.dtype)
    return graph.finished("ensemble")


def refuse_too_large(networks: Sequence[Network]) -> None:
    plans = [plan_of(network) for network in networks]
    if (size := sum(plan.size * plan.dtype.itemsize for plan in plans)) > MOST_BYTES:
        raise ValueError(f"an ONNX file holds at most {MOST_BYTES:,} bytes, got {size:,}")


def model_of(graph: Any) -> Any:
    """With the oldest operator sets that have all its nodes."""
    hashes = any(node.op_type == "BitwiseXor" for node in graph.node)
    opsets = [helper.make_opsetid("", OPSET_WITH_XOR if hashes else OPSET)]
    if any(node.domain == ML_DOMAIN for node in graph.node):
        opsets.append(helper.make_opsetid(ML_DOMAIN, ML_OPSET))
    return helper.make_model_gen_version(graph, opset_imports=opsets, producer_name="fastbp")


def _matrix(name: str, element: int, width: int) -> Any:
    return helper.make_tensor_value_info(name, element, ["rows", width])


def _element(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
