"""What skl2onnx asks of an estimator that it does not know. The outputs are as for its own."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper
from skl2onnx import update_registered_converter
from skl2onnx.common import data_types
from sklearn.base import is_classifier

from fastbp_kernels.graph import tasks

from .._adapting import flat_parameters, plan_of
from ..onnx._operations import OnnxOperations


def register(kind: type) -> None:
    """skl2onnx accepts options only for a class that is registered, even during a conversion."""
    alias = f"Fastbp{kind.__name__}"

    def parse(scope: Any, model: Any, inputs: Any, custom_parsers: Any = None) -> list[Any]:
        operator = scope.declare_local_operator(alias, model)
        operator.inputs = inputs
        operator.outputs.extend(declare_outputs(model, scope, inputs))
        return list(operator.outputs)

    options = {"zipmap": [True, False]}
    update_registered_converter(kind, alias, keep_shapes, convert, parser=parse, options=options)


def keep_shapes(operator: Any) -> None:
    """The outputs are declared with their shapes, so nothing is left to calculate."""


def declare_outputs(model: Any, scope: Any, inputs: Any) -> list[Any]:
    (X,), width = inputs, np.shape(model.coefs_[-1])[1]
    rows, numbers = X.get_first_dimension(), _number_type(X)
    if not is_classifier(model):
        return [scope.declare_local_variable("variable", numbers([rows, width]))]
    classes = _classes(model)
    kind = data_types.Int64TensorType if classes.dtype == np.int64 else data_types.StringTensorType
    labels = kind([rows, width] if _is_multilabel(model) else [rows])
    if _has_zipmap(model, scope):
        by_class = data_types.DictionaryType(kind([]), data_types.FloatTensorType([]))
        types = {"output_label": labels, "output_probability": data_types.SequenceType(by_class)}
    else:
        types = {"label": labels, "probabilities": numbers([rows, max(2, width)])}
    return [scope.declare_local_variable(name, each) for name, each in types.items()]


def convert(scope: Any, operator: Any, container: Any) -> None:
    writer, model, (X,) = Writer(scope, container), operator.raw_operator, operator.inputs
    is_double = _number_type(X) is data_types.DoubleTensorType
    dtype = np.dtype(np.float64 if is_double else np.float32)
    A = writer.network(model._attributes().network("numpy"), X.full_name, dtype)
    results = _classified(writer, model, A, dtype) if is_classifier(model) else [A]
    if is_classifier(model) and _has_zipmap(model, scope):
        classes = _classes(model)
        keys = "classlabels_int64s" if classes.dtype == np.int64 else "classlabels_strings"
        container.add_node(
            "ZipMap",
            writer.add("Cast", results.pop(), to=TensorProto.FLOAT),
            operator.outputs[1].full_name,
            op_domain="ai.onnx.ml",
            name=scope.get_unique_operator_name("ZipMap"),
            **{keys: classes.tolist()},
        )
    for result, output in zip(results, operator.outputs, strict=False):
        writer.add("Identity", result, into=output.full_name)


class Writer:
    """Adds nodes to skl2onnx's graph, under names that are new to it."""

    def __init__(self, scope: Any, container: Any) -> None:
        self.scope, self.container = scope, container

    def add(self, operator: str, *inputs: str, into: str | None = None, **attributes: Any) -> str:
        output = into or self.scope.get_unique_variable_name(operator)
        name = self.scope.get_unique_operator_name(operator)
        version = self.container.target_opset
        self.container.add_node(
            operator, list(inputs), [output], op_version=version, name=name, **attributes
        )
        return str(output)

    def constant(self, array: Any) -> str:
        name = self.scope.get_unique_variable_name("constant")
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        self.container.add_initializer(name, kind, list(array.shape), array.ravel().tolist())
        return str(name)

    def network(self, network: Any, X: str, dtype: np.dtype[Any]) -> str:
        plan, operations = plan_of(network), OnnxOperations(flat_parameters(network).astype(dtype))
        A = operations.run(tasks.prediction(plan), plan.slots)["out"]
        names = {
            k: self.constant(numpy_helper.to_array(v)) for k, v in operations.constants.items()
        }
        names["X"] = self.add("Cast", X, to=helper.np_dtype_to_tensor_dtype(dtype))
        for node in operations.nodes:
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            inputs = [names[name] for name in node.input]
            names[node.output[0]] = self.add(node.op_type, *inputs, **attributes)
        return names[A.name]


def _classified(writer: Writer, model: Any, A: str, dtype: np.dtype[Any]) -> list[str]:
    """The labels and the probabilities."""
    if _is_multilabel(model):
        chosen = writer.add("Greater", A, writer.constant(np.array(0.5, dtype)))
        return [writer.add("Cast", chosen, to=TensorProto.INT64), A]
    if np.shape(model.coefs_[-1])[1] == 1:
        rest = writer.add("Sub", writer.constant(np.array(1, dtype)), A)
        A = writer.add("Concat", rest, A, axis=1)
    best = writer.add("ArgMax", A, axis=1, keepdims=0)
    return [writer.add("Gather", writer.constant(_classes(model)), best), A]


def _number_type(X: Any) -> Any:
    is_double = isinstance(X.type, data_types.DoubleTensorType)
    return data_types.DoubleTensorType if is_double else data_types.FloatTensorType


def _classes(model: Any) -> Any:
    classes = np.array(np.asarray(model.classes_).tolist())
    return classes.astype(np.int64 if classes.dtype.kind in "biuf" else object)


def _is_multilabel(model: Any) -> bool:
    return bool(model._label_binarizer.y_type_.startswith("multilabel"))


def _has_zipmap(model: Any, scope: Any) -> bool:
    """Whether probabilities come as a mapping for each row, which is skl2onnx's default."""
    return not _is_multilabel(model) and scope.get_options(model, {"zipmap": True})["zipmap"]
