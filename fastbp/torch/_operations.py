"""The graph's operations, as PyTorch's own. `torch.fx` records them as plain Python."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace

import torch
from torch import fx, nn

from fastbp_kernels.aliases import Array
from fastbp_kernels.formulas.activations import ACTIVATIONS
from fastbp_kernels.formulas.tracing import Expression, expression_of
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.indexing import ArrayLibrary, Indexing, Nonzeros
from fastbp_kernels.graph.layers import ForwardPass, LayerEntry
from fastbp_kernels.graph.nodes import Apply
from fastbp_kernels.graph.plan import Plan
from fastbp_kernels.graph.slots import Slot

from .. import LayerNorm
from .._adapting import ForwardOperations
from ._formulas import Tensor, evaluate


class Sin(nn.Module):  # type: ignore[misc]
    """The activation sin(z), for which PyTorch has no layer.

    Examples
    --------
    >>> from torch import nn
    >>> siren = nn.Sequential(nn.Linear(2, 16), fastbp.torch.Sin(), nn.Linear(16, 1))
    """

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        """The sine of each element of the tensor `z`."""
        return z.sin()


class Exp(nn.Module):  # type: ignore[misc]
    """The activation exp(z), for which PyTorch has no layer.

    Examples
    --------
    >>> from torch import nn
    >>> positive = nn.Sequential(nn.Linear(3, 1), fastbp.torch.Exp())
    """

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        """The exponential of each element of the tensor `z`."""
        return z.exp()


MODULES: dict[str, tuple[type, dict[str, object]]] = {
    "sigmoid": (nn.Sigmoid, {}),
    "tanh": (nn.Tanh, {}),
    "relu": (nn.ReLU, {}),
    "leaky_relu": (nn.LeakyReLU, {"negative_slope": 0.01}),
    "elu": (nn.ELU, {"alpha": 1.0}),
    "softplus": (nn.Softplus, {"beta": 1.0, "threshold": 20.0}),
    "silu": (nn.SiLU, {}),
    "gelu": (nn.GELU, {"approximate": "none"}),
    "sin": (Sin, {}),
    "exp": (Exp, {}),
    "softmax": (nn.Softmax, {"dim": -1}),
}
"""For each built-in activation, PyTorch's layer and its settings."""

_NAMES = {expression_of(ACTIVATIONS[name].activate, 1): name for name in MODULES}


class TorchOperations(ForwardOperations[Tensor]):
    """On tensors whose last axis has the units. `parameters` has one for each slot's name."""

    def __init__(self, X: Tensor, parameters: Mapping[str, Tensor]) -> None:
        self.X, self.parameters = X, parameters

    def forward(self, A: Tensor, W: Tensor, b: Tensor | None) -> Tensor:
        return nn.functional.linear(A, W, b)

    def exact_forward(self, A: Tensor, W: Tensor) -> Tensor:
        """It is computed in float64, which autocast does not round."""
        return nn.functional.linear(A.double(), W.double()).type_as(W)

    def apply(
        self, expression: Expression, operands: Sequence[Tensor], width: int, summed: bool = False
    ) -> Sequence[Tensor]:
        if expression in _NAMES:
            kind, settings = MODULES[_NAMES[expression]]
            return [self.activate(kind(**settings), *operands)]
        if expression == _layer_norm(width):
            return [self.layer_norm(width, *operands)]
        return evaluate(expression, operands)

    def activate(self, layer: nn.Module, Z: Tensor) -> Tensor:
        return layer.forward(Z)

    def layer_norm(self, width: int, A: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return nn.functional.layer_norm(A, [width], gain, bias)

    def lookup(self, X: Tensor, indexing: Indexing, table: Tensor, b: Tensor | None) -> Tensor:
        """A row that is out of range gives NaN, as a recorded graph cannot raise."""
        assert not isinstance(indexing, Nonzeros)

        def constant(values: Array) -> Tensor:
            options = {"dtype": torch.from_numpy(values).dtype}
            node = X.tracer.create_proxy("call_function", torch.tensor, (values.tolist(),), options)
            return node.to(X.device)

        def where(condition: Tensor, x: Tensor, y: Tensor | float) -> Tensor:
            # `torch.fx` writes NaN as a global name, which TorchScript cannot read.
            is_nan = isinstance(y, float) and math.isnan(y)
            return torch.where(condition, x, x.new_zeros([]) / 0 if is_nan else y)

        xp = SimpleNamespace(floor=torch.floor, minimum=torch.minimum, where=where)
        library = ArrayLibrary(xp, lambda x: x.long(), lambda grid: grid.levels.map(constant))
        point = [X.narrow(-1, column, 1).double() for column in indexing.columns]
        first, *others = (
            nn.functional.embedding(rows, table) * weights.unsqueeze(-1).to(table.dtype)
            for rows, weights in indexing.weighted_indices(library, point)
        )
        return sum(others, first).flatten(-2)

    def split(self, whole: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        parts = whole.split(list(widths), -1)
        return [parts[i] for i in range(len(widths))]  # A recorded tuple cannot be iterated.

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def read(self, name: str, width: int) -> Tensor:
        return self.X

    def count(self, first: float, width: int) -> Tensor:
        return self.X.new_ones([width]).cumsum(0) + (first - 1)

    def parameter(self, slot: Slot) -> Tensor:
        return self.parameters[slot.name]


def ordered_slots(plan: Plan) -> list[Slot]:
    """The slots in the order of the flat vector."""
    return sorted(plan.slots.values(), key=lambda slot: slot.start)


@functools.lru_cache(maxsize=64)
def as_function(plan: Plan) -> Callable[..., Tensor]:
    """The prediction as a function that any tool can trace, of X and the `ordered_slots`."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    X = fx.Proxy(graph.placeholder("X"), tracer)
    names = [slot.name for slot in ordered_slots(plan)]
    inputs = {name: fx.Proxy(graph.placeholder(f"slot{i}"), tracer) for i, name in enumerate(names)}
    graph.output(TorchOperations(X, inputs).run(tasks.prediction(plan), plan.slots)["out"].node)
    return fx.GraphModule(nn.Module(), graph).forward  # type: ignore[no-any-return]


def _layer_norm(width: int) -> Expression:
    """The expression of a `LayerNorm` of this width, for recognising one inside any block."""
    network = ForwardPass(width, [LayerEntry(LayerNorm())])
    node = network.graph.finish({"out": network.As[-1]}).nodes[-1]
    assert isinstance(node, Apply)
    return node.expression
