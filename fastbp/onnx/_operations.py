"""The graph's operations, written out as ONNX's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper

from fastbp_kernels.aliases import Array
from fastbp_kernels.formulas.activations import ACTIVATIONS
from fastbp_kernels.formulas.tracing import Expression, Instruction, expression_of
from fastbp_kernels.graph.indexing import ArrayLibrary, Corners, Indexing, Nonzeros
from fastbp_kernels.graph.slots import Slot
from fastbp_kernels.graph.terms import Arithmetic, Term

from .._adapting import ForwardOperations

_NATIVE = {
    expression_of(ACTIVATIONS[name.lower()].activate, 1): name
    for name in ("Relu", "Sigmoid", "Softmax", "Tanh")
}
"""Runtimes fuse these. The others are written out from their formulas."""

_OPERATORS = {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "greater_equal": "GreaterOrEqual",
    "less_equal": "LessOrEqual",
    "xor": "BitwiseXor",
}
"""Where ONNX's name is not NumPy's with a capital."""


class Tensor(NamedTuple):
    """A value in the ONNX graph."""

    name: str
    width: int
    varies: bool
    """Whether it has a row for each observation. If not, it is broadcast along the rows."""


class OnnxOperations(ForwardOperations[Tensor]):
    """Collects `nodes` and `constants`. The input is called "X"."""

    def __init__(self, theta: Array, converts_X: bool = False) -> None:
        """`converts_X` says that X comes in another dtype than the parameters'."""
        self._theta, self._converts_X = theta, converts_X
        self._element = helper.np_dtype_to_tensor_dtype(theta.dtype)
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}

    def forward(self, A: Tensor, W: Tensor, b: Tensor | None) -> Tensor:
        operands = (A, W) if b is None else (A, W, b)
        return self._add("Gemm", *operands, transB=1)._replace(width=W.width)

    def apply(
        self, expression: Expression, operands: Sequence[Tensor], width: int, summed: bool = False
    ) -> Sequence[Tensor]:
        if expression in _NATIVE:
            return [self._add(_NATIVE[expression], *operands)]
        known, translate = dict(enumerate(operands)), functools.partial(self._translate, width)
        results = [expression.evaluate(index, known, translate) for index in expression.outputs]
        return [self._filling(result, width) for result in results]

    def lookup(self, X: Tensor, indexing: Indexing, table: Tensor, b: Tensor | None) -> Tensor:
        """A row that is out of range gives NaN, as ONNX cannot raise."""
        assert not isinstance(indexing, Nonzeros)
        xp, own = Arithmetic(self._operation, self._constant), self._element
        # Categories come from the input itself, which may be more exact than the network's dtype.
        source = X if isinstance(indexing, Corners) else X._replace(name="X")
        source = self._add("Cast", source, to=TensorProto.DOUBLE)
        columns = (self._constant([column], np.int64) for column in indexing.columns)
        point = [Term(xp, self._add("Gather", source, i, axis=1), np.float64) for i in columns]
        library = ArrayLibrary(xp, xp.to_integers, lambda grid: grid.levels.map(xp.constant))
        terms = []
        for rows, weights in indexing.weighted_indices(library, point):
            factors = self._add("Unsqueeze", weights.value, self._constant([2], np.int64))
            selected = self._add("Gather", table, rows.value)
            terms.append(self._add("Mul", selected, self._add("Cast", factors, to=own)))
        total = functools.reduce(functools.partial(self._add, "Add"), terms)
        levels = len(indexing.grid.resolutions) if isinstance(indexing, Corners) else 1
        width = levels * self.constants[table.name].dims[1]
        return self._add("Flatten", total, axis=1)._replace(width=width)

    def split(self, whole: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        name, sizes = f"Split{len(self.nodes)}", self._constant(widths, np.int64)
        parts = [Tensor(f"{name}.{i}", width, varies=True) for i, width in enumerate(widths)]
        outputs = [part.name for part in parts]
        self.nodes.append(
            helper.make_node("Split", [whole.name, sizes.name], outputs, name, axis=1)
        )
        return parts

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return self._add("Concat", *parts, axis=1)._replace(width=sum(p.width for p in parts))

    def read(self, name: str, width: int) -> Tensor:
        given = Tensor(name, width, varies=True)
        return self._add("Cast", given, to=self._element) if self._converts_X else given

    def count(self, first: float, width: int) -> Tensor:
        return self._constant(first + np.arange(width))._replace(width=width)

    def parameter(self, slot: Slot) -> Tensor:
        """For a matrix W, the `width` is that of A Wᵀ."""
        self.constants[slot.name] = numpy_helper.from_array(slot.view(self._theta), slot.name)
        return Tensor(slot.name, slot.shape[0], varies=False)

    def _translate(self, width: int, instruction: Instruction, operands: list[Tensor]) -> Tensor:
        match instruction.op:
            case "constant":
                return self._constant(instruction.value)
            case "expm1":
                return self._add("Sub", self._add("Exp", *operands), self._constant(1))
            case "log1p":
                return self._add("Log", self._add("Add", *operands, self._constant(1)))
            case "erf" if self._theta.dtype == np.float64:  # ONNX Runtime has it only in float32.
                single = self._add("Erf", self._add("Cast", *operands, to=TensorProto.FLOAT))
                return self._add("Cast", single, to=TensorProto.DOUBLE)
            case "not_equal":
                return self._add("Not", self._add("Equal", *operands))
            case "sum":
                row, axes = self._filling(operands[0], width), self._constant([1], np.int64)
                return self._add("ReduceSum", row, axes)._replace(width=1)
            case "max":
                row = self._filling(operands[0], width)
                return self._add("ReduceMax", row, axes=[1])._replace(width=1)
        return self._operation(instruction.op, operands)

    def _operation(self, op: str, operands: list[Tensor], dtype: type | None = None) -> Tensor:
        if op == "to_integers":
            return self._add("Cast", *operands, to=TensorProto.INT64)
        return self._add(_OPERATORS.get(op, op.capitalize()), *operands)

    def _filling(self, tensor: Tensor, width: int) -> Tensor:
        """The tensor, broadcast to `width` units for each row of X."""
        if tensor.varies and tensor.width == width:
            return tensor
        rows = self._add("Shape", self.read("X", 1), end=1)
        shape = self._add("Concat", rows, self._constant([width], np.int64), axis=0)
        return Tensor(self._add("Expand", tensor, shape).name, width, varies=True)

    def _add(self, operator: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        """A new node, whose result has the shape that its inputs broadcast to."""
        name, names = f"{operator}{len(self.nodes)}", [each.name for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return Tensor(name, max(each.width for each in inputs), any(each.varies for each in inputs))

    def _constant(self, value: ArrayLike, dtype: type | None = None) -> Tensor:
        name = f"constant{len(self.constants)}"
        array = np.asarray(value, dtype or self._theta.dtype)
        self.constants[name] = numpy_helper.from_array(array, name)
        return Tensor(name, 1, varies=False)
