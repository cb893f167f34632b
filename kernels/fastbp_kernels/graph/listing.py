"""A graph as text that a person can read."""

from dataclasses import fields

from ..formulas.listing import assignments
from .nodes import Apply, Backward, Coefficient, Forward, Graph, Parameter, Read, Reduce, Value


def describe(graph: Graph) -> str:
    """Each node is a line or a few, with the widths of its results in brackets."""
    names: dict[Value, str] = {}
    lines = []
    for node in graph.nodes:
        match node:
            case Read(name) | Coefficient(name) | Parameter(name):
                names[node.outputs[0]] = name
                continue
        inputs = [names[value] for value in node.inputs]
        names |= {value: f"v{len(names) + i}" for i, value in enumerate(node.outputs)}
        outputs = [f"{names[value]}[{value.width}]" for value in node.outputs]
        match node:
            case Forward(W, b):
                lines.append(f"forward   {outputs[0]} = {inputs[0]} {W}^T{f' + {b}' if b else ''}")
            case Backward(W):
                lines.append(f"backward  {outputs[0]} = {inputs[0]} {W}")
            case Reduce(slot, adds):
                D, A = (*inputs, "1")[:2]
                lines.append(f"reduce    d {slot} {'+=' if adds else '='} {D}^T {A}")
            case Apply(expression, _, summed):
                first, *rest = assignments(expression, inputs, outputs + ["cost"] * summed)
                lines += [f"apply     {first}", *(f"          {line}" for line in rest)]
            case _:
                own = [f.name for f in fields(node) if f.name not in ("inputs", "outputs")]
                operands = ", ".join([*inputs, *(f"{name}={getattr(node, name)}" for name in own)])
                lines.append(f"{type(node).__name__.lower():<9} {', '.join(outputs)} of {operands}")
    return "\n".join(
        [*lines, *(f"result    {name} = {names[v]}" for name, v in graph.results.items())]
    )
