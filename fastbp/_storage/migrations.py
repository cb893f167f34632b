"""What an earlier release stored, rewritten as the present format has it.

A file or a pickle passes through here once, as it opens. No other code knows of versions.
`docs/files.md` says what each one had.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.formulas import losses, on_numpy, plain_data
from fastbp_kernels.formulas.tracing import expression_of

from .._architecture.architecture import Architecture
from .._architecture.blocks import Scaled
from .._architecture.description import are_close
from .._formulas import POINTS, Custom, Huber

VERSION = 4

Documents: TypeAlias = dict[str, Any]
Tensors: TypeAlias = dict[str, Array]


def upgrade_description(version: int, document: dict[str, Any], formulas: Iterable[object]) -> None:
    """Version 1 knew a custom formula by a few of its values, and later ones by the formula."""
    if version > 1:
        return
    for entry in (*document["activation"], document["loss"], document["output"]):
        if isinstance(entry, dict) and "values" in entry:
            wanted, entry["formula"] = np.array(entry.pop("values")), None
            for f in (f for f in formulas if isinstance(f, Custom) and f.name == entry["custom"]):
                values = np.nan_to_num(f._values(POINTS)).ravel()[::3]
                if values.shape == wanted.shape and are_close(values, wanted):
                    entry["formula"] = plain_data.dump(f._value)


def upgrade_pickle(stored: dict[str, Any]) -> dict[str, Any]:
    """The first two versions had no number, and the first kept a generator itself."""
    if "training" in stored:
        return {"version": 2} | stored
    random, state, steps, epochs = stored["progress"]
    document = {"random": random.bit_generator.state, "steps": steps, "epochs": epochs}
    tensors = {} if state is None else {"optimizer": state}
    return stored | {"version": 1, "training": (document, tensors)}


def upgrade(
    version: int, architecture: Architecture, theta: Array, documents: Documents, tensors: Tensors
) -> Architecture:
    """Change the documents and the tensors in place. Flat vectors are `by_rows`."""
    if version < 2:
        _from_version_1(documents, tensors)
    if version < 3:
        architecture = _in_standardised_units(architecture, documents, tensors)
        _from_version_2(architecture, documents, tensors)
    if version < 4:
        _from_version_3(theta, documents, tensors)
    return architecture


def _from_version_1(documents: Documents, tensors: Tensors) -> None:
    """It knew a state by its shape, had one clock for any schedule, and no record of a run."""
    training, kind = documents["training"], None
    if (state := tensors.pop("optimizer", None)) is not None and np.isfinite(state).all():
        kind = ("descent", "momentum", "adam")[len(state)]
        tensors |= {"optimizer": state} if len(state) else {}
    clocks = {None: training["epochs"]}
    training.update(seed=None, optimizer=kind, clocks=clocks, columns={}, frozen=0)
    if history := documents.pop("history", None):
        for name in ("loss", "validation_loss"):
            tensors[f"history.{name}"] = np.array(history[name], np.float64)
        settings = {"metric": None, "validation": history["validation_loss"] or None}
        documents["run"] = {"settings": settings, "chunks": {}, "best_epoch": history["best_epoch"]}


def _from_version_2(architecture: Architecture, documents: Documents, tensors: Tensors) -> None:
    training, plan = documents["training"], architecture.plan
    clocks = [[name, name, [[epochs, 0]], 0] for name, epochs in training["clocks"].items()]
    # Missed steps were not counted. A frozen parameter that Adam has never moved has missed all.
    frozen = [plan.slots[name] for name in architecture.frozen_names(training["frozen"])]
    squares = tensors["optimizer"][1] if training["optimizer"] == "adam" else np.ones(plan.size)
    missed = {s.name: training["steps"] for s in frozen if not squares[s.start : s.stop].any()}
    training.update(clocks=clocks, missed_steps=missed, drawn_with=None, averaged_steps=0)
    if (run := documents.get("run")) and "data" in run["settings"]:
        run["settings"] = {"metric": None, "average": None} | run["settings"]
        # Rows on disk, in chunks or picked by number were known only by samples.
        samples = [*(run["settings"]["data"] or ()), *(run["settings"]["validation"] or ())]
        whole = [name for own in run.get("digests", {}).values() for name in own if name[0] == "X"]
        is_whole = len(whole) == len(samples) and all(len(sample) == 32 for sample in samples)
        run["rows_vary"] = not is_whole or isinstance(run["chunks"], str)
        run["chunks"] = None


def _in_standardised_units(
    architecture: Architecture, documents: Documents, tensors: Tensors
) -> Architecture:
    """Until version 3, a built-in loss behind `Scaled(y)` was in y's own units."""
    last, loss, given = architecture.layers[-1], architecture.plan.loss, architecture.loss
    if not (
        isinstance(last, Scaled) and isinstance(loss, losses.TermwiseLoss) and loss.standardises
    ):
        return architecture
    if loss.name == "huber":  # In other units its delta would make it another loss.
        delta = given.delta if isinstance(given, Huber) else 1.0
        return dataclasses.replace(architecture, loss=Huber(delta, standardised=False))
    spread = np.array([last.spread])
    if loss is losses.LOSSES["gaussian"]:
        factor, offset = 1.0, np.log(spread).sum()
    else:
        # The optimizer's state is that of another objective, and would give steps of any size.
        _forget_state(documents, tensors)
        # This is exact for one column, and near enough for `patience`.
        before, now = (
            on_numpy.evaluate(expression_of(loss.terms, 2), errors, 0 * errors)[0].sum()
            for errors in (spread, np.ones_like(spread))
        )
        factor, offset = now / before, 0.0
    for name in tensors.keys() & {"history.loss", "history.validation_loss"}:
        tensors[name] = factor * tensors[name] - offset
    return architecture


def _from_version_3(theta: Array, documents: Documents, tensors: Tensors) -> None:
    training = documents["training"]
    training["clocks"] = [
        [sum(epochs for epochs, _ in periods), latest, None]
        for _, latest, periods, _ in training["clocks"]
    ]
    if "inverse_hessian" in tensors:  # BFGS could overflow.
        scale, arrays = tensors["inverse_hessian.scale"], ("inverse_hessian", "pairs")
        if not (0 < scale[0] < np.inf and all(np.isfinite(tensors[a]).all() for a in arrays)):
            _forget_state(documents, tensors)
    if "average" in tensors:  # Training went on from any element that had been edited since.
        average, own = tensors["average"]
        tensors["average"] = np.stack([theta, np.where(theta == average, own, theta)])
    if not (run := documents.get("run")):
        return
    settings, scores = run["settings"], tensors.get("history.metric", np.empty(0))
    has_chunks = settings.pop("data", True) is None
    settings["validation"] = settings["validation"] is not None
    has_score = len(scores) and not run["callback_edits"]
    defaults: dict[str, Any] = dict.fromkeys(["digests", "start", "start_state", "reason"]) | {
        "rows_vary": has_chunks and run["chunks"] is None,
        "callback_edits": False,
        "stopped_by_callback": False,
        "evaluations": len(tensors["history.loss"]) + 1,
    }
    documents["run"] = defaults | run | {"score": float(scores[-1]) if has_score else None}
    documents["run"]["drew_no_biases"] = True


def _forget_state(documents: Documents, tensors: Tensors) -> None:
    documents["training"].update(optimizer=None, steps=0)
    for name in ("optimizer", "pairs", "inverse_hessian", "inverse_hessian.scale"):
        tensors.pop(name, None)
