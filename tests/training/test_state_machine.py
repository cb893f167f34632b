"""Drawn sequences of calls, with options that meet, against the plain trainer of `reference`.

`SEQUENCES=5000 pytest tests/training/test_state_machine.py` runs it for longer.
"""

import copy
import functools
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hypothesis import assume, reject, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

import fastbp
from fastbp.schedules import Cosine, Exponential, WarmUp

from ..helpers import assert_close, flat
from ..on_disk import Recorded
from . import reference
from .reference import Data, Reference, Run, TooCloseToCall

try:
    from pandas import DataFrame
except ImportError:
    DataFrame = np.asfortranarray

ROWS, TOLERANCE = 24, 1e-6
OUTPUTS = {"squared_error": 2, "logistic": 1, "cross_entropy": 3}
FIRST_OUTPUT = fastbp.RowLoss(lambda xp, row: (row.a[0] - row.y[0]) ** 2)
NAMES = [f"{kind}.{i}" for kind in reference.KINDS for i in range(3)]


def falling(epoch):
    return 0.05 / (1 + epoch)


def either(*values):
    return st.sampled_from(values)


RATES = either(0.03, Cosine(0.05, 3), Exponential(0.05, 0.8), WarmUp(0.04, 2), falling)
CLIPPING = either(None, 0.3)
STEPPING = st.one_of(
    st.builds(fastbp.Adam, RATES, clip_norm=CLIPPING),
    st.builds(fastbp.AdamW, RATES, weight_decay=st.just(0.1), clip_norm=CLIPPING),
    st.builds(
        fastbp.SOAP, RATES, weight_decay=either(0, 0.1), refresh=either(2, 10), clip_norm=CLIPPING
    ),
    st.builds(fastbp.SGD, RATES, either(0, 0.8), clip_norm=CLIPPING),
    st.builds(fastbp.SGD, RATES, st.just(0.5), st.just(True)),
)
SEARCHING = st.one_of(
    st.builds(fastbp.LBFGS, either(2, 10), either(1e-5, 0.05), either(None, 3)),
    st.builds(fastbp.BFGS, st.just(1e-5), either(None, 4)),
)
OPTIMIZERS = st.booleans().flatmap(lambda searches: SEARCHING if searches else STEPPING)
EDITS = either("nothing", "clip", "shrink", "freeze", "stop", "X", "y", "sample_weight")
CONTAINERS = either("array", "columns", "list", "frame", "mapped", "store", "sparse", "chunks")


def problem(loss, seed):
    random = np.random.default_rng(seed)
    X = random.standard_normal((ROWS, 3))
    y = {
        "squared_error": 2 * np.sin(X[:, :2]) + random.standard_normal((ROWS, 2)),
        "logistic": (X[:, 0] > random.standard_normal(ROWS)) * 1.0,
        "cross_entropy": random.permutation(ROWS) % 3,
    }[loss]
    return Data(X, y, random.uniform(0.5, 2, ROWS), random.random(y.shape) < 0.85)


@functools.cache
def held_out_rows(loss, seed):
    """By `validation=0.25`. Each row gets a column, whose weights move only if it is trained on."""
    network = fastbp.Network([ROWS, OUTPUTS[loss]], loss=loss, seed=seed)
    before, y = network.weights[0].copy(), problem(loss, 0).y
    network.fit(np.eye(ROWS), y, validation=0.25, epochs=1, optimizer=fastbp.SGD(1))
    return (network.weights[0] == before).all(axis=0)


def with_class_weights(data, class_weight):
    if class_weight is None:
        return data
    labels = data.y.astype(int)
    if class_weight == "balanced":
        totals = np.bincount(labels, data.weights)
        by_class = totals.sum() / np.count_nonzero(totals) / np.maximum(totals, 1e-9)
        return data._replace(weights=data.weights * by_class[labels])
    return data._replace(weights=data.weights * [class_weight.get(i, 1) for i in labels])


def edit(network, kind):
    """A `Reference` is edited as a network is."""
    if kind == "clip":
        np.clip(W := network.parameters["weights.0"], -0.2, None, out=W)
    elif kind == "shrink":
        for array in network.parameters.values():
            array *= 0.99
    elif kind == "freeze":
        freeze(network, ["weights.1"])


def freeze(network, names):
    if isinstance(network, Reference):
        network.freeze(names)
    else:
        network.frozen = names


class Crash(Exception):
    pass


class Call:
    """One drawn call of `fit`, which can be made on networks and on their references."""

    def __init__(self, draw, loss, seeds, is_ensemble, folder):
        self.own_loss, self.seeds, self.folder = loss, seeds, folder
        count, classifies = len(seeds), loss != "squared_error"
        self.container, self.edits = draw(CONTAINERS), draw(st.none() | EDITS)
        has_chunks = self.container == "chunks"

        def for_each(strategy):
            if is_ensemble and draw(st.booleans()):
                return [draw(strategy) for _ in seeds]
            return draw(strategy)

        optimizer = for_each(STEPPING if has_chunks else OPTIMIZERS)
        each = optimizer if isinstance(optimizer, list) else [optimizer]
        steps = [isinstance(one, fastbp.Optimizer) for one in each]
        self.options = options = {
            "epochs": draw(st.integers(0, 6)),
            "optimizer": optimizer,
            "batch_size": draw(either(5, 8, *[None] * (not has_chunks))) if any(steps) else None,
            "shuffle": not has_chunks and draw(st.booleans()),
            "loss": draw(either(None, None, FIRST_OUTPUT, *["huber"] * (not classifies))),
            "l2": for_each(either(0, 0.05)),
            "dropout": for_each(either((0, 0), (0.2, 0.3), (0, 0.5))) if all(steps) else (0, 0),
            "average": draw(either(0, 0.7)) if all(steps) else 0,
            "patience": draw(either(None, 1, 2)),
            "restart": draw(either(False, False, True)),
            "class_weight": None,
        }
        self.is_weighted = draw(st.booleans())
        self.is_masked = options["loss"] is not FIRST_OUTPUT and not classifies
        self.is_masked &= draw(st.booleans())
        if classifies and options["loss"] is None:
            options["class_weight"] = draw(either(None, {1: 3}, *["balanced"] * (not has_chunks)))
        ways = ["share", *["rows"] * is_ensemble] * (not has_chunks)
        self.validation = draw(either(None, "arrays", *ways))
        self.rows = None
        if self.validation == "rows":
            options["validation_rows"] = [np.arange(i, ROWS, 3) for i in range(count)]
        if is_ensemble and not has_chunks and self.validation != "share" and draw(st.booleans()):
            self.rows = options["rows"] = [np.arange(i, ROWS + 4) % 20 for i in range(count)]
        metrics = ["accuracy" if classifies else "r2", "error", "network"]
        self.metric = draw(either(None, *metrics * bool(self.validation or not has_chunks)))

    def on_networks(self, model, networks, crash_at=None, **options):
        data = self._data()
        X, y = self._contained(data.X), data.y
        arrays = {"X": X, "y": y, "sample_weight": data.weights, "mask": data.mask}
        arrays["sample_weight"] = data.weights if self.is_weighted else None
        if self.container == "chunks":
            parts = [np.s_[:7], np.s_[7:]]
            arrays = {
                "X": [tuple(a if a is None else a[p] for a in arrays.values()) for p in parts]
            }
        validation = {"arrays": tuple(self._data(1)), "share": 0.25}.get(self.validation)
        functions = self._functions(networks, data._replace(X=X), crash_at)
        result = model.fit(**arrays, validation=validation, **functions, **self.options | options)
        return result if isinstance(result, list) else [result]

    def on_references(self, references):
        data, options, runs = self._data(), dict(self.options), []
        each = {name: options.pop(name) for name in ("optimizer", "l2", "dropout")}
        class_weight, listed = options.pop("class_weight"), options.pop("validation_rows", None)
        options.pop("rows", None)

        def reader(source, rows):
            return lambda: with_class_weights(source.select(rows), class_weight)

        for i, member in enumerate(references):
            own = {name: v[i] if isinstance(v, list) else v for name, v in each.items()}
            held, held_out = np.zeros(ROWS, bool), None
            if self.validation == "arrays":
                held_out = reader(self._data(1), np.s_[:])
            elif self.validation:
                held = held_out_rows(self.own_loss, self.seeds[i])
                held = np.isin(np.arange(ROWS), listed[i]) if listed else held
                held_out = reader(data, held)
            rows = reader(data, self.rows[i] if self.rows else ~held)
            runs.append(Run(member, rows=rows, held_out=held_out, **own))
            size = options["batch_size"] or ROWS
            steps = 1 if self.container == "chunks" else -(-len(rows().X) // size)
            assume(learns(member, own["optimizer"], options["epochs"], steps, options["restart"]))
        functions = self._functions(references, data)
        return reference.train(runs, has_chunks=self.container == "chunks", **functions, **options)

    def _data(self, seed=0):
        data = problem(self.own_loss, seed)
        weights = data.weights if self.is_weighted or seed else np.ones(ROWS)
        return data._replace(weights=weights, mask=data.mask if self.is_masked else None)

    def _contained(self, X):
        if self.container == "mapped":
            file = tempfile.mktemp(dir=self.folder)
            mapped = np.lib.format.open_memmap(file, "w+", X.dtype, X.shape)
            mapped[:] = X
            return mapped
        return {
            "columns": np.asfortranarray,
            "list": np.ndarray.tolist,
            "frame": DataFrame,
            "store": Recorded,
            "sparse": scipy.sparse.csr_array,
        }.get(self.container, np.asarray)(X)

    def _functions(self, networks, data, crash_at=None):
        probe = problem(self.own_loss, 2).X

        def callback(histories):
            histories = histories if isinstance(histories, list) else [histories]
            epochs = max(len(history.loss) for history in histories)
            if epochs == crash_at:
                raise Crash
            for network in networks:
                edit(network, self.edits)
            if self.edits == "X":
                halve(data.X)
            elif self.edits == "y" and self.own_loss == "squared_error":
                data.y[::2] += 0.3
            elif self.edits == "sample_weight" and self.is_weighted:
                data.weights[:5] *= 2
            return self.edits == "stop" and epochs == 2

        def error(y, predictions):
            if self.own_loss == "cross_entropy":
                return predictions[np.arange(len(y)), y].mean()
            return -abs(y - predictions).mean()

        def of_networks(y, predictions):
            return sum(np.sin(9 * network.predict(probe)).mean() for network in networks)

        metric = {"error": error, "network": of_networks}.get(self.metric, self.metric)
        return {"metric": metric, "callback": callback if self.edits or crash_at else None}


def halve(X):
    if isinstance(X, list):
        X[:] = [[x / 2 for x in row] for row in X]
    elif isinstance(X, Recorded):
        X[:] = X[:] / 2
    else:
        X /= 2


def learns(member, optimizer, epochs, steps, restart):
    """Whether a schedule gives any step a rate. `test_carrying_on` has the calls that don't."""
    if not (isinstance(optimizer, fastbp.Optimizer) and epochs):
        return True
    member = copy.deepcopy(member)
    if restart:
        member.restart()
    return any(member.rates_to_come(optimizer, np.arange(epochs * steps) / steps))


class Training(RuleBasedStateMachine):
    @initialize(loss=either(*OUTPUTS), count=either(0, 0, 2, 3), backend=either("numba", "numpy"))
    def create(self, loss, count, backend):
        self.loss, self.seeds, self.backend = loss, range(max(1, count)), backend
        options = {"loss": loss, "dtype": "float64", "backend": backend}
        networks = [
            fastbp.Network([3, 5, 4, OUTPUTS[loss]], "tanh", seed=seed, **options)
            for seed in self.seeds
        ]
        self.references = list(map(Reference, networks))
        self.model = fastbp.Ensemble(networks) if count else networks[0]

    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

    def teardown(self):
        self.folder.cleanup()

    @property
    def networks(self):
        return getattr(self.model, "members", [self.model])

    @invariant()
    def agrees(self):
        for network, member in zip(self.networks, self.references, strict=True):
            ours, theirs = (flat(each.parameters.values()) for each in (network, member))
            assert np.linalg.norm(ours - theirs) <= TOLERANCE * np.linalg.norm(theirs)
            member.take_rounding_of(network)

    @rule(data=st.data(), crash_at=either(None, None, 0, 1, 2, 3), anew=st.booleans())
    def fit(self, data, crash_at, anew):
        """With `crash_at` there is a checkpoint, and the same network or a new program resumes."""
        folder, is_ensemble = self.folder.name, isinstance(self.model, fastbp.Ensemble)
        call = Call(data.draw, self.loss, self.seeds, is_ensemble, folder)
        try:
            wanted = call.on_references(self.references)
        except TooCloseToCall:
            reject()
        except ValueError:
            with pytest.raises(ValueError, match=r"edited.*average.*restart=True"):
                call.on_networks(self.model, self.networks)
            self.create(self.loss, len(self.seeds) * is_ensemble, self.backend)
            return
        if crash_at is None:
            self.compare(call.on_networks(self.model, self.networks), wanted)
            return
        path, start = Path(tempfile.mktemp(dir=folder)), pickle.dumps(self.model)
        try:
            call.on_networks(self.model, self.networks, crash_at, checkpoint=path)
        except Crash:
            anew |= not path.exists()
        self.model = pickle.loads(start) if anew else self.model
        try:
            got = call.on_networks(self.model, self.networks, checkpoint=path)
        except ValueError as error:
            # The rows that a callback has edited are lost with the program.
            if call.edits not in ("X", "y", "sample_weight") or "resume=True" not in str(error):
                raise
            self.model = pickle.loads(start)
            got = call.on_networks(self.model, self.networks)
        self.compare(got, wanted)

    @rule(optimizer=STEPPING, member=st.integers(0, 2), by_hand=st.booleans())
    def step(self, optimizer, member, by_hand):
        network, member, (ours, theirs) = self.objectives(member, by_hand)
        if not any(member.rates_to_come(optimizer, [0, 1])):
            with pytest.raises(ValueError, match="a rate of 0"):
                network.step(ours(), optimizer)
            return
        network.step(ours(), optimizer)
        member.step(theirs(member.parameters)[1], optimizer)

    @rule(
        optimizer=OPTIMIZERS,
        member=st.integers(0, 2),
        by_hand=st.booleans(),
        steps=st.integers(0, 4),
        edits=either(None, "nothing", "clip", "freeze"),
        restart=st.booleans(),
    )
    def minimize(self, optimizer, member, by_hand, steps, edits, restart):
        network, member, (ours, theirs) = self.objectives(member, by_hand)
        assume(learns(member, optimizer, steps, 1, restart))
        callbacks = [edits and (lambda _, n=n: edit(n, edits)) for n in (network, member)]
        got = network.minimize(ours, optimizer, steps=steps, callback=callbacks[0], restart=restart)
        run = Run(member, optimizer, objective=theirs)
        self.compare([got], reference.train([run], steps, callback=callbacks[1], restart=restart))

    @rule(kind=either("clip", "shrink"))
    def edit(self, kind):
        for each in (*self.networks, *self.references):
            edit(each, kind)

    @rule(names=st.lists(either(*NAMES), unique=True, max_size=4))
    def freeze(self, names):
        for each in (*self.networks, *self.references):
            freeze(each, names)

    @rule(way=either("file", "lean file", "pickle", "copy"))
    def reopen(self, way):
        if way.endswith("file"):
            self.model.save(path := Path(self.folder.name, "saved"), training=way == "file")
            self.model = fastbp.load(path, self.backend)
        else:
            self.model = (
                pickle.loads(pickle.dumps(self.model)) if way == "pickle" else copy.copy(self.model)
            )
        for member in self.references if way == "lean file" else ():
            member.restart()

    def objectives(self, number, by_hand):
        """A penalty that is added `by_hand` has a gradient for frozen layers too."""
        network, member = (e[number % len(e)] for e in (self.networks, self.references))
        data, l2 = problem(self.loss, 3)._replace(mask=None), 0.1 * by_hand

        def ours():
            gradients = network.gradients(data.X, data.y, sample_weight=data.weights)
            if not by_hand:
                return gradients
            penalty = sum(l2 / 2 * (W**2).sum() for W in network.weights)
            pulls = [l2 * W for W in network.weights], [0 * b for b in network.biases]
            return gradients + fastbp.Gradients(penalty, *pulls)

        def theirs(theta):
            cost, gradient = member.cost(theta, data, data.weights.sum(), l2=l2)
            frozen = (theta[name] for name in member.frozen if name.startswith("weights"))
            return cost + sum(l2 / 2 * (W**2).sum() for W in frozen), gradient

        return network, member, (ours, theirs)

    def compare(self, got, wanted):
        for ours, theirs in zip(got, wanted, strict=True):
            for name in ("reason", "best_epoch", "stopped_early"):
                assert getattr(ours, name) == getattr(theirs, name), name
            for name in ("loss", "validation_loss", "metric"):
                assert_close(getattr(ours, name), getattr(theirs, name), TOLERANCE)


TestTraining = Training.TestCase
TestTraining.settings = settings(
    max_examples=int(os.environ.get("SEQUENCES", 40)), stateful_step_count=8
)
