"""An architecture as plain data, which is how files hold it."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.formulas import on_numpy, plain_data
from fastbp_kernels.formulas.rows import Unreadable
from fastbp_kernels.formulas.tracing import Expression
from fastbp_kernels.graph.plan import Plan

from .._formulas import Activation, CrossEntropy, Custom, Huber, Loss, Quantile
from .._row_functions import RowLoss
from .architecture import Architecture, LayerLike, LossLike
from .blocks import Block
from .formula_block import Formula

LOSSES_WITH_A_SETTING: dict[str, Callable[[float], LossLike]] = {
    "cross_entropy": CrossEntropy,
    "huber": Huber,
    "unstandardised_huber": functools.partial(Huber, standardised=False),
    "quantile": Quantile,
}


class Refusal(ValueError):
    """Its message needs only the file's name before it."""


def describe(architecture: Architecture) -> dict[str, Any]:
    """Custom formulas are written out, but only so that they can be known again."""
    sizes_of_formulas = (sizes for _, _, sizes in architecture.formulas)

    def layer(entry: LayerLike) -> object:
        if isinstance(entry, tuple):
            return list(map(layer, entry))
        if isinstance(entry, Formula):
            sizes = next(sizes_of_formulas)
            traced = [list(sizes), plain_data.dump_row(entry.traced(*sizes))]
            return {"Formula": {"custom": entry.name, "rows": traced}}
        return {type(entry).__name__: entry._fields()} if isinstance(entry, Block) else entry

    return {
        "layers": [layer(entry) for entry in architecture.layers],
        "activation": [describe_formula(f, architecture) for f in architecture.hidden],
        "loss": describe_formula(architecture.loss, architecture),
        "output": describe_formula(architecture.output, architecture),
        "dtype": architecture.dtype,
    } | ({"constants": dict(architecture.constants)} if architecture.constants else {})


def have_same_layers(first: Architecture, second: Architecture) -> bool:
    """Formulas are the same if they compute the same, even where one is a copy from a pickle."""
    if first.layers == second.layers:
        return True
    return bool(first.formulas) and describe(first)["layers"] == describe(second)["layers"]


def refuse_unlike(architectures: Sequence[Architecture]) -> None:
    """An ensemble's members have one architecture, but for `Scaled`'s and constants' numbers."""
    if not architectures:
        raise ValueError("an ensemble must have at least one network, got none")
    first = architectures[0]
    wanted = _shared_by_members(first)
    for i, other in enumerate(architectures):
        if other is not first:
            found = _shared_by_members(other)
            for name in (name for name in wanted if found[name] != wanted[name]):
                raise ValueError(
                    f"an ensemble's networks must have the same {name}, got {wanted[name]} in "
                    f"network 0 and {found[name]} in network {i}"
                )


def _shared_by_members(architecture: Architecture) -> dict[str, Any]:
    return describe(architecture) | {
        "layers": repr(list(architecture.layers)),
        "formulas": [
            plain_data.dump_row(formula.traced(*sizes))
            for _, formula, sizes in architecture.formulas
        ],
        "constants": [name for name, _ in architecture.constants],
    }


def describe_formula(given: object, architecture: Architecture) -> object:
    if isinstance(given, RowLoss):
        return {"custom": given.name, "rows": _traced_rows(given, architecture)}
    if isinstance(given, Custom):
        return {"custom": given.name, "formula": plain_data.dump(given._value)}
    if isinstance(given, CrossEntropy):
        return {"cross_entropy": given.smoothing}
    if isinstance(given, Huber):
        return {"huber" if given.standardised else "unstandardised_huber": given.delta}
    return {"quantile": given.level} if isinstance(given, Quantile) else given


def architecture_from(
    stored: dict[str, Any], formulas: Sequence[object], check: Callable[[Plan], None]
) -> Architecture:
    """`check` may refuse the sizes. It sees them before a user's function is traced for them."""

    def formula(entry: Any, kind: type) -> Any:
        if isinstance(entry, str):
            return entry
        if "custom" not in entry:
            ((name, setting),) = entry.items()
            return LOSSES_WITH_A_SETTING[name](setting)
        kind = RowLoss if kind is Loss and "rows" in entry else kind
        named = [f for f in formulas if isinstance(f, kind) and vars(f)["name"] == entry["custom"]]
        # The very formula that was saved comes before one that only gives nearly its values.
        for agree, candidate in itertools.product((operator.eq, _agree), named):
            if _is_described(candidate, entry, agree):
                return candidate
        problem = "the one given has other values"
        if not named:
            problem = f"pass it in formulas=[...], as a fastbp.{kind.__name__} of that name"
        what = {Activation: "activation", Formula: "Formula"}.get(kind, "loss")
        raise Refusal(f"needs the custom {what} {entry['custom']!r}: {problem}")

    def layer(entry: Any, formula_block: Callable[[Any], Formula]) -> Any:
        if isinstance(entry, list):
            return [layer(part, formula_block) for part in entry]
        if not isinstance(entry, dict):
            return entry
        ((name, fields),) = entry.items()
        if name == "Formula":
            return formula_block(fields)
        return {kind.__name__: kind for kind in Block.__subclasses__()}[name]._from_fields(fields)

    def checked(layers: list[LayerLike], loss: LossLike) -> Architecture:
        constants = stored.get("constants")
        return Architecture.checked(layers, hidden, loss, output, stored["dtype"], constants)

    hidden = [formula(entry, Activation) for entry in stored["activation"]]
    output, loss = formula(stored["output"], Activation), stored["loss"]
    stand_in = RowLoss(lambda xp, row: row.a[0])
    has_rows = isinstance(loss, dict) and bool(loss.get("rows"))
    loss = loss if has_rows else formula(loss, Loss)
    plan = checked(layer(stored["layers"], _as_stored), stand_in if has_rows else loss).plan
    check(plan)
    if has_rows:
        n_in, n_out, y_width = loss["rows"][0]
        if (n_in, n_out) != (plan.n_in, plan.n_out) or y_width not in _y_widths(n_out):
            raise Refusal(f"is inconsistent: its loss is for the sizes {loss['rows'][0]}")
        loss = formula(loss, Loss)
    return checked(layer(stored["layers"], lambda fields: formula(fields, Formula)), loss)


def _as_stored(fields: dict[str, Any]) -> Formula:
    """A stand-in that gives the network its sizes, with no function to trace."""
    (n_in, width), traced = fields["rows"]
    block = Formula._restored(fields["custom"], {(n_in, width): traced})
    block.n_in = n_in
    return block


def custom_formulas(architecture: Architecture) -> list[object]:
    given = *architecture.hidden, architecture.loss, architecture.output
    blocks = (formula for _, formula, _ in architecture.formulas)
    return [*(f for f in given if isinstance(f, Custom | RowLoss)), *blocks]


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


def _is_described(
    candidate: Any, entry: dict[str, Any], agree: Callable[[Expression, Expression], bool]
) -> bool:
    if "formula" in entry:
        stored = entry["formula"] and plain_data.load(entry["formula"])
        return bool(stored) and agree(candidate._value, stored)
    if not entry["rows"]:
        return True
    sizes, stored = entry["rows"][0], plain_data.load_row(entry["rows"][1])
    try:
        traced = candidate._formula(*sizes)
    except (IndexError, Unreadable):
        return False
    reads_the_same = traced is not None and traced.readings == stored.readings
    return reads_the_same and agree(traced.expression, stored.expression)


@np.errstate(all="ignore")
def _agree(first: Expression, second: Expression) -> bool:
    """Whether they give the same at every scale, and on both sides of each of their constants."""
    constants = [i.value for e in (first, second) for i in e.instructions if i.op == "constant"]
    near = np.outer(constants, [0.5, 0.999, 1.001, 2]).ravel()
    sizes = np.concatenate([np.geomspace(1e-4, 1e6, 300), np.linspace(0.013, 9.1, 300), near])
    points = np.tile(np.concatenate([sizes, -sizes]), (first.arity, 8))
    operands = np.random.default_rng(0).permuted(points, axis=1)
    got, wanted = (np.array(on_numpy.evaluate(e, *operands)) for e in (first, second))
    if got.shape != wanted.shape:
        return False
    return all(map(are_close, got, wanted))


def are_close(got: Array, wanted: Array) -> bool:
    """Where both are finite. Values that cancel get some slack, in proportion to the usual ones."""
    both = np.isfinite(got) & np.isfinite(wanted)
    sizes = abs(wanted[both & (wanted != 0)])
    slack = 1e-9 * min(1.0, float(np.median(sizes))) if len(sizes) else 0.0
    return bool(both.any()) and np.allclose(got[both], wanted[both], rtol=1e-6, atol=slack)
