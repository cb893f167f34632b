"""An architecture as plain data, which is how files hold it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbp_kernels.formulas import on_numpy, plain_data
from fastbp_kernels.formulas.tracing import Expression
from fastbp_kernels.graph.plan import Plan

from .._formulas import POINTS, Activation, Custom, Huber, Loss, Quantile, RowLoss
from .architecture import Architecture, LayerLike
from .blocks import Block


class Refusal(ValueError):
    """Its message needs only the file's name before it."""


def describe(architecture: Architecture) -> dict[str, Any]:
    """Custom formulas are written out, but only so that they can be known again."""

    def layer(entry: LayerLike) -> object:
        if isinstance(entry, tuple):
            return list(map(layer, entry))
        return {type(entry).__name__: entry._fields()} if isinstance(entry, Block) else entry

    return {
        "layers": [layer(entry) for entry in architecture.layers],
        "activation": [describe_formula(f, architecture) for f in architecture.hidden],
        "loss": describe_formula(architecture.loss, architecture),
        "output": describe_formula(architecture.output, architecture),
        "dtype": architecture.dtype,
    }


def refuse_unlike(architectures: Sequence[Architecture]) -> None:
    """An ensemble's members have one architecture, but each `Scaled` may have its own numbers."""
    if not architectures:
        raise ValueError("an ensemble must have at least one network, got none")
    first = architectures[0]
    wanted = describe(first) | {"layers": repr(list(first.layers))}
    for i, other in enumerate(architectures):
        if other is not first:
            found = describe(other) | {"layers": repr(list(other.layers))}
            for name in (name for name in wanted if found[name] != wanted[name]):
                raise ValueError(
                    f"an ensemble's networks must have the same {name}, got {wanted[name]} in "
                    f"network 0 and {found[name]} in network {i}"
                )


def describe_formula(given: object, architecture: Architecture) -> object:
    if isinstance(given, RowLoss):
        return {"custom": given.name, "rows": _traced_rows(given, architecture)}
    if isinstance(given, Custom):
        return {"custom": given.name, "formula": plain_data.dump(given._value)}
    if isinstance(given, Huber):
        return {"huber": given.delta}
    return {"quantile": given.level} if isinstance(given, Quantile) else given


def architecture_from(
    stored: dict[str, Any], formulas: Sequence[object], check: Callable[[Plan], None]
) -> Architecture:
    """`check` may refuse the sizes. It sees them before a `RowLoss` is traced for them."""

    def formula(entry: Any, kind: type) -> Any:
        if isinstance(entry, str):
            return entry
        if "custom" not in entry:
            return Huber(entry["huber"]) if "huber" in entry else Quantile(entry["quantile"])
        kind = RowLoss if "rows" in entry else kind
        named = [f for f in formulas if isinstance(f, kind) and vars(f)["name"] == entry["custom"]]
        for candidate in named:
            if _is_described(candidate, entry):
                return candidate
        problem = "the one given has other values" if named else "pass it in formulas=[...]"
        what = "activation" if kind is Activation else "loss"
        raise Refusal(f"needs the custom {what} {entry['custom']!r}: {problem}")

    def layer(entry: Any) -> Any:
        if isinstance(entry, list):
            return list(map(layer, entry))
        if not isinstance(entry, dict):
            return entry
        ((name, fields),) = entry.items()
        return {kind.__name__: kind for kind in Block.__subclasses__()}[name]._from_fields(fields)

    hidden = [formula(entry, Activation) for entry in stored["activation"]]
    layers, output = list(map(layer, stored["layers"])), formula(stored["output"], Activation)
    if isinstance(loss := stored["loss"], dict) and loss.get("rows"):
        stand_in = RowLoss(lambda xp, row: row.a[0])
        plan = Architecture.checked(layers, hidden, stand_in, output, stored["dtype"]).plan
        check(plan)
        n_in, n_out, y_width = loss["rows"][0]
        if (n_in, n_out) != (plan.n_in, plan.n_out) or y_width not in _y_widths(n_out):
            raise Refusal(f"is inconsistent: its loss is for the sizes {loss['rows'][0]}")
    return Architecture.checked(layers, hidden, formula(loss, Loss), output, stored["dtype"])


def custom_formulas(architecture: Architecture) -> list[object]:
    given = *architecture.hidden, architecture.loss, architecture.output
    return [f for f in given if isinstance(f, Custom | RowLoss)]


def _traced_rows(loss: RowLoss, architecture: Architecture) -> list[Any]:
    """The sizes and the formula, for the fewest columns of y with which the loss can be traced."""
    sizes = architecture.plan.n_in, architecture.plan.n_out
    for y_width in _y_widths(sizes[1]):
        try:
            if formula := loss._formula(*sizes, y_width):
                return [[*sizes, y_width], plain_data.dump_row(formula)]
        except (IndexError, ValueError):
            continue
    return []


def _y_widths(n_out: int) -> list[int | None]:
    """For which a `RowLoss` may be described. None stands for any width."""
    return [None, n_out, *range(1, 1025)]


def _is_described(candidate: Any, entry: dict[str, Any]) -> bool:
    if "values" in entry:  # Format version 1 has only these few.
        values = np.nan_to_num(candidate._values(POINTS)).ravel()[::3]
        return np.allclose(values, entry["values"], rtol=1e-6, atol=1e-9)
    if "formula" in entry:
        return _agree(candidate._value, plain_data.load(entry["formula"]))
    if not entry["rows"]:
        return True
    sizes, stored = entry["rows"][0], plain_data.load_row(entry["rows"][1])
    try:
        traced = candidate._formula(*sizes)
    except IndexError:
        return False
    reads_the_same = traced is not None and traced.readings == stored.readings
    return reads_the_same and _agree(traced.expression, stored.expression)


@np.errstate(all="ignore")
def _agree(first: Expression, second: Expression) -> bool:
    """Whether they give the same at every scale, and on both sides of each of their constants."""
    if first == second:
        return True
    constants = [i.value for e in (first, second) for i in e.instructions if i.op == "constant"]
    near = np.outer(constants, [0.5, 0.999, 1.001, 2]).ravel()
    sizes = np.concatenate([np.geomspace(1e-4, 1e6, 300), np.linspace(0.013, 9.1, 300), near])
    points = np.tile(np.concatenate([sizes, -sizes]), (first.arity, 8))
    operands = np.random.default_rng(0).permuted(points, axis=1)
    (got,), (wanted,) = (on_numpy.evaluate(e, *operands) for e in (first, second))
    both = np.isfinite(got) & np.isfinite(wanted)
    return bool(both.any()) and np.allclose(got[both], wanted[both], rtol=1e-6, atol=1e-9)
