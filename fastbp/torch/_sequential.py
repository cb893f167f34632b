"""A prediction's graph as an `nn.Sequential`."""

from collections.abc import Iterator

import torch
from torch import fx, nn

from fastbp_kernels.aliases import Array
from fastbp_kernels.graph import tasks
from fastbp_kernels.graph.nodes import Graph, Node, Read, Value
from fastbp_kernels.graph.plan import Plan
from fastbp_kernels.graph.slots import Role, Slot

from ._formulas import Tensor
from ._operations import TorchOperations


def as_sequential(plan: Plan, theta: Array) -> nn.Sequential:
    """The prediction as a sequence of modules, which have copies of the parameters."""
    layers, tensors = [], dict[str, Tensor]()
    for stage in _stages(tasks.prediction(plan)):
        operations = ModuleOperations(theta, tensors)
        layers.append(operations.module(operations.run(stage, plan.slots)["out"]))
    return nn.Sequential(*layers)


class ModuleOperations(TorchOperations):
    """Records one module, with PyTorch's own layers in it wherever there are such."""

    def __init__(self, theta: Array, tensors: dict[str, Tensor]) -> None:
        """All modules keep their slots in `tensors`, so those that read one constant share it."""
        self._theta, self._tensors, self._graph = theta, tensors, fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self._graph)
        self._members: dict[str, Tensor | nn.Module] = {}
        super().__init__(fx.Proxy(self._graph.placeholder("X"), self._tracer), {})

    def module(self, result: Tensor) -> nn.Module:
        """The module that takes X to `result`: one of PyTorch's layers, or else a `GraphModule`."""
        output = self._graph.output(result.node)
        for node in self._graph.find_nodes(op="get_attr"):
            if not node.users:  # A layer has taken this parameter for its own.
                self._graph.erase_node(node)
        first, *others = [node for node in self._graph.nodes if node is not self.X.node]
        if first.op == "call_module" and others == [output]:
            return self._members[first.target]
        return fx.GraphModule(self._members, self._graph)

    def forward(self, A: Tensor, W: Tensor, b: Tensor | None) -> Tensor:
        n_out, n_in = self._members[W.node.target].shape
        return self._call(nn.Linear(n_in, n_out, b is not None, device="meta"), A, weight=W, bias=b)

    def activate(self, layer: nn.Module, Z: Tensor) -> Tensor:
        return self._call(layer, Z)

    def layer_norm(self, width: int, A: Tensor, gain: Tensor, bias: Tensor) -> Tensor:
        return self._call(nn.LayerNorm(width, device="meta"), A, weight=gain, bias=bias)

    def parameter(self, slot: Slot) -> Tensor:
        # A wide first layer is column-major, and PyTorch's tools expect a weight to be row-major.
        tensor = torch.tensor(slot.view(self._theta)).contiguous()
        tensor = tensor if slot.role == Role.FIXED else nn.Parameter(tensor)
        name = slot.name.replace(".", "_")
        self._members[name] = self._tensors.setdefault(name, tensor)
        return fx.Proxy(self._graph.get_attr(name), self._tracer)

    def _call(self, layer: nn.Module, A: Tensor, **parameters: Tensor | None) -> Tensor:
        """Give the layer these parameters, and record a call of it."""
        for attribute, recorded in parameters.items():
            if recorded is not None:
                tensor = self._members[recorded.node.target]
                setattr(layer, attribute, nn.Parameter(tensor, tensor.requires_grad))
        number = sum(isinstance(member, nn.Module) for member in self._members.values())
        name = f"{type(layer).__name__.lower()}{number}"
        self._members[name] = layer
        return fx.Proxy(self._graph.call_module(name, (A.node,)), self._tracer)


def _stages(graph: Graph) -> Iterator[Graph]:
    """The graph, cut wherever one value is all that later nodes need. Each piece reads it as X."""
    X = graph.reads["X"]
    sources = [node for node in graph.nodes if not node.inputs and not isinstance(node, Read)]
    live: set[Value] = {X}
    nodes: list[Node] = []
    for node, spent in zip(graph.nodes, graph.last_uses, strict=True):
        if not node.inputs:
            continue
        nodes.append(node)
        live = live.union(node.outputs).difference(spent)
        if len(live) == 1:
            (result,) = live
            used = {value for each in nodes for value in each.inputs}
            needed = [source for source in sources if used.intersection(source.outputs)]
            yield Graph((Read("X", outputs=(X,)), *needed, *nodes), {"out": result})
            X, nodes = result, []
