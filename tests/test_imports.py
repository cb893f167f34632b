"""Imports run one way."""

import ast
import graphlib
import importlib.util
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastbp
import fastbp_kernels

LAYERS = [
    ["fastbp.__main__", "fastbp.sklearn", "fastbp.torch"],
    ["fastbp.c", "fastbp.onnx"],
    ["fastbp._adapting"],
    ["fastbp._ensemble", "fastbp._exporting"],
    ["fastbp._network"],
    ["fastbp._operations", "fastbp._to_function", "fastbp._training"],
    ["fastbp._calls", "fastbp._storage"],
    ["fastbp._state"],
    ["fastbp._architecture"],
    ["fastbp._data", "fastbp.distributed"],
    ["fastbp._dispatch"],
    ["fastbp._row_functions"],
    ["fastbp._backends", "fastbp._formulas", "fastbp._ranks", "fastbp.schedules"],
    ["fastbp._arguments", "fastbp._public_names"],
    ["fastbp"],
    ["fastbp_kernels.cpu", "fastbp_kernels.cuda"],
    ["fastbp_kernels.arrays"],
    ["fastbp_kernels.engine"],
    ["fastbp_kernels"],
    ["fastbp_kernels.graph"],
    ["fastbp_kernels.formulas"],
    ["fastbp_kernels.aliases", "fastbp_kernels.forks"],
]
"""A module belongs to its longest prefix here, and imports only from that or from further down."""


def place(module):
    prefixes = [
        (len(p), depth, p)
        for depth, row in enumerate(LAYERS)
        for p in row
        if f"{module}.".startswith(f"{p}.")
    ]
    return max(prefixes)[1:] if prefixes else None


def imports(node, package):
    if isinstance(node, ast.ImportFrom):
        base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{base}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    else:
        for child in ast.iter_child_nodes(node):
            yield from imports(child, package)


def edges():
    for root in (Path(package.__file__).parent for package in (fastbp, fastbp_kernels)):
        for file in set(root.rglob("*.py")) - {root / "__init__.py"}:
            *package, name = file.relative_to(root.parent).with_suffix("").parts
            for imported in imports(ast.parse(file.read_text(encoding="utf-8")), ".".join(package)):
                yield ".".join([*package, name]), imported


def test_the_direction():
    places = [(edge, *map(place, edge)) for edge in edges() if place(edge[1])]
    assert len(places) > 200
    assert [edge for edge, own, other in places if own != other and own[0] >= other[0]] == []


def test_no_cycle():
    modules = {module for module, _ in edges()}
    graph = {module: set() for module in modules}
    for module, imported in edges():
        # What is imported is a module, or a name in a module or in a package's __init__.
        owner = imported.rpartition(".")[0]
        if module in modules:
            graph[module] |= {imported, owner, f"{owner}.__init__"} & modules - {module}
    assert "fastbp._storage.files" in graph["fastbp._network"]
    graphlib.TopologicalSorter(graph).prepare()  # It raises an error that lists any cycle.


def test_adapters_reach_inside_only_through_one_module():
    adapters = "fastbp.sklearn", "fastbp.torch", "fastbp.onnx", "fastbp.c"
    reached = {
        imported.split(".")[1]
        for module, imported in edges()
        if module.startswith(adapters) and imported.startswith("fastbp._")
    }
    assert reached == {"_adapting", "_arguments"}


def test_one_module_touches_cupy():
    assert {module for module, imported in edges() if imported.startswith("cupy")} == {
        "fastbp_kernels.cuda.card"
    }


def test_the_mlp_estimators_do_not_import_babel():
    program = """
import pickle, sys
from fastbp.sklearn import MLPClassifier
assert "babel" not in sys.modules
assert pickle.loads(b"cfastbp.sklearn\\nBlend\\n.").__name__ == "Blend"
assert "babel" in sys.modules
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("name", sorted(set(fastbp.__all__) - {"schedules"}))
def test_python_finds_the_source(name):
    assert re.search(rf"^(class|def) {name}\b", inspect.getsource(getattr(fastbp, name)), re.M)


@pytest.mark.parametrize("protocol", range(2, pickle.HIGHEST_PROTOCOL + 1))
def test_pickles_name_no_private_module(protocol):
    softsign = fastbp.Activation(lambda xp, z: z / (1 + abs(z)))
    doubled = fastbp.Formula(lambda xp, row: [2 * row.a[0]])
    loss = fastbp.RowLoss(lambda xp, row: (row.a[0] - row.y[0]) ** 2)
    layers = [fastbp.Scaled([1, 2]), 3, fastbp.Residual(2), 1, doubled]
    net = fastbp.Network(layers, softsign, loss)
    history = net.fit([[1], [2]], [0, 1], epochs=1, optimizer=fastbp.SOAP())
    things = [net, history, net.route(), net.gradients([[1]], [0]), fastbp.SOAP(), fastbp.Huber(2)]

    stored = pickle.dumps(things, protocol)
    assert not re.search(rb"fastbp\._|fastbp_kernels", stored)
    assert list(map(repr, pickle.loads(stored))) == list(map(repr, things))
