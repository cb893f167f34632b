"""The estimators are what their public attributes say, and other tools can read them."""

import copy
import pickle
import re

import numpy as np
import pytest
from scipy.special import softmax
from sklearn import metrics
from sklearn import neural_network as theirs
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import LabelBinarizer, StandardScaler

import fastbp
from fastbp import sklearn as ours

from ..estimators import LABELS, TARGETS, X
from ..helpers import assert_close, flat

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def fitted(library, target, rows=X, **settings):
    name, y, own = TARGETS[target]
    settings = {"hidden_layer_sizes": (7, 5), "max_iter": 3, "random_state": 0} | own | settings
    return getattr(library, name)(**settings).fit(rows, y)


def outputs(model):
    return getattr(model, "predict_proba", model.predict)(X)


def prune(model):
    model.coefs_[:2] = model.coefs_[0][:, :4].copy(), model.coefs_[1][:4].copy()
    model.intercepts_[0] = model.intercepts_[0][:4].copy()


def replace_then_edit(model):
    model.coefs_[1] = own = np.ones((7, 5))
    outputs(model)
    own[2] = -1


def drop_a_layer(model):
    model.coefs_[1:] = [model.coefs_[1] @ model.coefs_[2]]
    del model.intercepts_[1]
    model.n_layers_ -= 1


EDITS = {
    "in place": lambda model: model.coefs_[0].__imul__(2),
    "output": lambda model: setattr(model, "out_activation_", "tanh"),
    "logistic output": lambda model: setattr(model, "out_activation_", "logistic"),
    "activation": lambda model: model.set_params(activation="logistic"),
    "prune": prune,
    "replace then edit": replace_then_edit,
    "drop a layer": drop_a_layer,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("target", ["binary", "multiclass", "multioutput"])
def test_an_edit_gives_scikit_learns_result(target, edit):
    got, wanted = (fitted(library, target) for library in (ours, theirs))
    got = pickle.loads(pickle.dumps(got))
    for model in (got, wanted):
        outputs(model)
        EDITS[edit](model)
    for each in (got, pickle.loads(pickle.dumps(got)), copy.deepcopy(got)):
        assert_close(outputs(each), outputs(wanted), 1e-10)
    if edit != "drop a layer":  # scikit-learn cannot train on from that.
        for model in (got, wanted):
            model.set_params(warm_start=True).fit(X, TARGETS[target][1])
        assert_close(outputs(got), outputs(wanted), 1e-8)
        assert_close(got.loss_curve_, wanted.loss_curve_, 1e-8)


def test_an_estimator_built_by_hand():
    wanted, got = fitted(theirs, "multiclass"), ours.MLPClassifier()
    for name in ("coefs_", "intercepts_", "n_layers_", "n_outputs_", "out_activation_"):
        setattr(got, name, getattr(wanted, name))
    got._label_binarizer = LabelBinarizer().fit(LABELS)
    assert np.array_equal(got.predict(X), wanted.predict(X))


def test_subclasses_hooks():
    def subclass(library):
        class Bounded(library.MLPRegressor):
            def _init_coef(self, fan_in, fan_out, dtype):
                return self._random_state.normal(0, 0.1, (fan_in, fan_out)), np.zeros(fan_out)

            def _initialize(self, y, layer_units, dtype):
                super()._initialize(y, layer_units, dtype)
                self.out_activation_ = "softmax"

        return Bounded(max_iter=3, random_state=0).fit(X, abs(X[:, :3])).predict(X)

    assert_close(subclass(ours), subclass(theirs), 1e-9)


def test_a_loaded_estimator_builds_no_network_to_predict(monkeypatch):
    model = pickle.loads(pickle.dumps(fitted(ours, "binary")))
    monkeypatch.delattr(fastbp.Network, "from_arrays")
    assert np.array_equal(model.predict(X), model.classes_[outputs(model).argmax(1)])


@pytest.mark.parametrize("target", ["multiclass", "multilabel"])
def test_the_log_loss_is_clipped_on_unscaled_data(target):
    got, wanted = (fitted(library, target, 1e6 * X) for library in (ours, theirs))
    assert_close(got.loss_curve_, wanted.loss_curve_, 1e-4)


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda kind: kind(alpha=-1).fit(X, LABELS), "The 'alpha' parameter of MLPClassifier must"),
        (lambda kind: kind(activation="x").fit(X, LABELS), "The 'activation' parameter of"),
        (lambda kind: kind(max_iter=1.5).fit(X, LABELS), "The 'max_iter' parameter of"),
        (lambda kind: kind((3, 0)).fit(X, LABELS), "hidden_layer_sizes must be > 0, got [3, 0]"),
        (lambda kind: kind().partial_fit(X[:1], ["c"], classes=["a", "b"]), "'y' has ['c']"),
        (lambda kind: kind().fit(X, LABELS, [1, 2]), "sample_weight.shape == (2,), expected"),
        (lambda kind: kind(max_iter=1).fit(X, LABELS).predict(X * np.nan), "Input X contains NaN"),
        (lambda kind: kind(max_iter=1).fit(X, LABELS).predict(X[:0]), "0 sample(s)"),
        (
            lambda kind: (
                kind().partial_fit(X, LABELS, classes=LABELS).partial_fit(X, LABELS, None, [1])
            ),
            "is not the same as on last call to partial_fit",
        ),
    ],
)
def test_errors_have_scikit_learns_phrases(call, phrase):
    for library in (theirs, ours):
        with pytest.raises(ValueError, match=re.escape(phrase)):
            call(library.MLPClassifier)


def test_logits_hidden_layers_and_the_network():
    model = fitted(ours, "multiclass")
    assert_close(softmax(model.decision_function(X), axis=1), outputs(model), 1e-12)
    A = X
    for layer in range(2):
        A = np.maximum(A @ model.coefs_[layer] + model.intercepts_[layer], 0)
        assert_close(model.hidden_activations(X, layer), A, 1e-12)
    assert_close(model.hidden_activations(X), A, 1e-12)
    with pytest.raises(ValueError, match="one of the 2 hidden layers, got 2"):
        model.hidden_activations(X, 2)
    assert model.network_.loss == "cross_entropy"
    assert_close(model.network_.predict(X), outputs(model), 1e-12)


def test_the_validation_loss_curve():
    model = ours.MLPClassifier(early_stopping=True, max_iter=4, random_state=0)
    held = np.where(np.arange(80) < 3, 99, LABELS[150:])  # A label that training has not seen.
    model.fit(X[:150], LABELS[:150], X_val=X[150:], y_val=held)
    assert len(model.validation_loss_curve_) == 4
    best = model.validation_loss_curve_[np.argmax(model.validation_scores_)]
    assert_close(best, metrics.log_loss(held[3:], model.predict_proba(X[153:])), 1e-10)


def test_fastbps_own_optimizers():
    optimizer = fastbp.AdamW(fastbp.schedules.Cosine(0.05, epochs=4), clip_norm=0.1)
    settings = {"alpha": 0, "shuffle": False, "batch_size": 46}
    network = fitted(ours, "multiclass", optimizer=fastbp.SGD(0), **settings).network_
    network.fit(X, LABELS // 10, epochs=3, batch_size=46, shuffle=False, optimizer=optimizer)
    model = fitted(ours, "multiclass", optimizer=optimizer, **settings)
    assert_close(flat(W.T for W in model.coefs_), flat(network.weights), 1e-10)
    model = fitted(ours, "multiclass", optimizer=fastbp.LBFGS(), max_iter=60)
    assert model.score(X, LABELS) > 0.97


def test_auto_keeps_small_jobs_off_the_card(emulator):
    model = fitted(ours, "binary")
    assert not emulator.calls
    assert_close(model.predict_proba(X[:1]), outputs(model)[:1], 1e-12)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("target", TARGETS)
def test_skl2onnx_takes_a_pipeline(target, zipmap):
    skl2onnx, runtime = map(pytest.importorskip, ("skl2onnx", "onnxruntime"))
    (name, y, own), rows = TARGETS[target], X.astype(np.float32)
    model = getattr(ours, name)(activation="gelu", max_iter=3, random_state=0, **own)
    pipeline = make_pipeline(StandardScaler(), model).fit(rows, y)
    options = {"zipmap": False} if name == "MLPClassifier" and not zipmap else None
    graph = skl2onnx.to_onnx(pipeline, rows[:1], options=options).SerializeToString()
    got = runtime.InferenceSession(graph).run(None, {"X": rows})
    if name == "MLPRegressor":
        assert_close(got[0], pipeline.predict(rows).reshape(len(X), -1), 1e-5)
        return
    assert np.array_equal(got[0], pipeline.predict(rows))
    if zipmap and target != "multilabel":
        got[1] = [[row[label] for label in model.classes_] for row in got[1]]
    assert_close(got[1], pipeline.predict_proba(rows), 1e-5)


def test_export_takes_an_estimator(tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), fitted(ours, "multiclass")
    prune(model)
    fastbp.onnx.export(model, path := tmp_path / "model.onnx")
    assert_close(runtime.InferenceSession(path).run(["A"], {"X": X})[0], outputs(model), 1e-10)
    with pytest.raises(TypeError, match="for a pipeline, use skl2onnx"):
        fastbp.onnx.export(make_pipeline(model), path)
