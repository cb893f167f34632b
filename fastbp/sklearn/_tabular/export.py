"""A fitted estimator as one ONNX graph, from the raw columns to the prediction."""

import contextlib
from typing import Any

import numpy as np
from onnx import TensorProto
from sklearn.base import is_regressor

from ...onnx._graphs import GraphBuilder, refuse_too_large
from .amounts import MARKS, NumberFormat
from .cells import GAPS, CellError
from .features import HARD_LIMIT, SOFT_LIMIT, Features
from .labels import UNSEEN, CategoryFormat
from .reader import Reader


def table_graph(estimator: Any) -> Any:
    """Each of its models gives an output, from the weighted mean over that model's networks."""
    models = estimator._models
    refuse_too_large([member for _, blend in models for member in blend.ensemble.members])
    graph, numbers, codes = _inputs(estimator._reader)
    for i, (features, blend) in enumerate(models):
        X = _transform(graph, features, numbers, codes)
        pairs = zip(blend.ensemble.members, blend.shares, strict=True)
        terms = [graph.add("Mul", graph.network(member, X), share) for member, share in pairs]
        A, width = graph.add("Sum", *terms), 1
        if is_regressor(estimator):
            A = graph.add("Add", graph.add("Mul", A, estimator._spread), estimator._mean)
            width = len(estimator._mean)
        elif (count := len(estimator._every_classes[i])) > 2:
            width = count
        elif count == 2:
            A = _columns(graph, A, [1])
        else:  # The networks have a second class that never occurs.
            A = graph.add("ReduceSum", A, np.array([1]))
        graph.output(f"A.{i}" if len(models) > 1 else "A", A, width)
    return graph.finished("table")


def _inputs(reader: Reader) -> tuple[GraphBuilder, list[str], list[str]]:
    """A new graph, and the names of the table's numbers and of its codes, in the table's order."""
    for place, each in zip(reader.order, reader.used, strict=True):
        has_one_form = isinstance(each, NumberFormat) and len(each.affixes) == 1
        if not (has_one_form or isinstance(each, CategoryFormat)):
            raise ValueError(
                "ONNX takes columns of categories and of numbers in one form, got "
                f"{reader.name_at(place)!r} ({each.kind}): turn it into numbers before fit"
            )
    is_number = [each.kind in MARKS.values() for each in reader.formats]
    if all(is_number):
        graph = GraphBuilder({"X": (TensorProto.DOUBLE, len(is_number))})
        return graph, [_columns(graph, "X", reader.order)] if reader.order else [], []

    names = [str(reader.name_at(place)) for place in range(len(is_number))]
    if "" in names or len(set(names)) < len(names):
        raise ValueError(f"ONNX needs a name of its own for each column, got {names}")
    types = [(TensorProto.DOUBLE if each else TensorProto.STRING, 1) for each in is_number]
    graph, numbers, codes = GraphBuilder(dict(zip(names, types, strict=True))), [], []
    for place, settled in zip(reader.order, reader.used, strict=True):
        if isinstance(settled, CategoryFormat):
            codes.append(graph.codes(names[place], _spellings(settled), UNSEEN))
        else:
            numbers.append(names[place])
    return graph, numbers, codes


def _spellings(categories: CategoryFormat) -> dict[str, int]:
    """ONNX matches text exactly, so the usual other spellings of each category are listed too."""
    known = {*categories.spellings, *GAPS, "NaN", "true", "false"}
    known |= set(map(str.strip, known))
    known |= {f"{text}.0" for text in known if text.isdecimal()}
    cases = str, str.lower, str.upper, str.title, str.capitalize
    codes = {}
    for text in sorted({case(text) for text in known for case in cases}):
        with contextlib.suppress(CellError):
            codes[text] = categories.code_of(text)
    return codes


def _transform(
    graph: GraphBuilder, features: Features, numbers: list[str], codes: list[str]
) -> str:
    """`Features.transform`, step by step."""
    if not len(features.kept):
        rows = graph.add("Shape", graph.first_input, end=1)
        return graph.add("Expand", np.zeros((1, 1)), graph.add("Concat", rows, [1], axis=0))
    means = [graph.add("Gather", lookup, codes[i]) for i, lookup in features.target_means]
    parts = _scaled(graph, features, [*numbers, *means]) if numbers or means else []
    for lookup, code in zip(features.levels, codes, strict=True):
        is_level = graph.add(
            "Equal", graph.add("Gather", lookup, code), np.arange(lookup.max() + 1)
        )
        parts.append(graph.add("Cast", is_level, to=TensorProto.DOUBLE))
    base = graph.add("Concat", *parts, axis=1)

    parts = [_columns(graph, base, features.kept)]
    if len(features.ramp_columns):
        ramps = graph.add("Sub", features.ramp_ends, _columns(graph, base, features.ramp_columns))
        ramps = graph.add("Div", ramps, features.ramp_ends - features.ramp_starts)
        parts.append(graph.add("Clip", ramps, 0.0, 1.0))
    return graph.add("Concat", *parts, axis=1)


def _scaled(graph: GraphBuilder, features: Features, columns: list[str]) -> list[str]:
    """`ScaledNumbers.transform`, step by step."""
    scaler, numbers = features.numbers, graph.add("Concat", *columns, axis=1)
    is_gap = graph.add("IsNaN", numbers)
    scaled = graph.add("Div", graph.add("Sub", numbers, scaler.centres), scaler.scales)
    scaled = graph.add("Clip", graph.add("Where", is_gap, 0.0, scaled), -HARD_LIMIT, HARD_LIMIT)
    ratio = graph.add("Div", scaled, SOFT_LIMIT)
    hypotenuse = graph.add("Sqrt", graph.add("Add", graph.add("Mul", ratio, ratio), 1.0))
    parts = [graph.add("Div", scaled, hypotenuse)]
    if len(scaler.flagged):
        flags = graph.add("Cast", is_gap, to=TensorProto.DOUBLE)
        parts.append(_columns(graph, flags, scaler.flagged))
    return parts


def _columns(graph: GraphBuilder, matrix: str, indices: Any) -> str:
    return graph.add("Gather", matrix, np.asarray(indices, np.int64), axis=1)
