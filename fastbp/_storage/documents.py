"""A snapshot as JSON documents and tensors, which files and pickles both hold.

One check serves both ways, so whatever is saved will open.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastbp_kernels import soap
from fastbp_kernels.aliases import Array

from .. import _arguments
from .._architecture.architecture import Architecture
from .._data.columns import Columns
from .._state.clocks import Clock
from .._state.progress import Average, InverseHessian, Progress
from .._state.snapshots import RunRecord, Snapshot
from .migrations import Documents, Tensors, upgrade

STATE_VECTORS = {None: 0, "descent": 0, "momentum": 1, "adam": 2, "lbfgs": 0, "bfgs": 0}
"""For each kind of optimizer but SOAP, the rows of `Progress.state`."""


def encoded(snapshot: Snapshot) -> tuple[Array, Documents, Tensors]:
    """The parameters, and all else but the architecture. Flat vectors are `by_rows`."""
    _refuse_inconsistent(snapshot)
    _, theta, progress, run = _reordered(snapshot, snapshot.architecture.plan.by_rows)
    training, tensors = encoded_progress(progress)
    documents = {"training": training}
    if run:
        documents["run"] = dict(run.record)
        tensors |= {"history.loss": run.loss, "history.validation_loss": run.validation_loss}
        tensors |= {"history.metric": run.metric} if len(run.metric) else {}
        tensors |= {} if run.best is None else {"best": run.best}
    return theta, documents, tensors


def decoded(
    version: int, architecture: Architecture, theta: Array, documents: Documents, tensors: Tensors
) -> Snapshot:
    """The inverse of `encoded`, for what any version of the format holds."""
    architecture, run = upgrade(version, architecture, theta, documents, tensors), None
    if "run" in documents:
        losses = tensors["history.loss"], tensors["history.validation_loss"]
        metric = tensors.get("history.metric", np.empty(0))
        run = RunRecord(*losses, metric, tensors.get("best"), dict(documents["run"]))
    progress = _decoded_progress(documents["training"], tensors)
    snapshot = _reordered(
        Snapshot(architecture, theta, progress, run), architecture.plan.as_laid_out
    )
    _refuse_inconsistent(snapshot)
    return snapshot


def encoded_progress(progress: Progress) -> tuple[dict[str, Any], Tensors]:
    """Its state is on the host."""
    document = {
        "random": progress.stream,
        "seed": progress.seed,
        "drawn_with": progress.drawn_with,
        "epochs": progress.epochs,
        "optimizer": progress.kind,
        "steps": progress.steps,
        "missed_steps": progress.missed_steps,
        "averaged_steps": progress.average.steps if progress.average else 0,
        "clocks": [clock[:3] for clock in progress.clocks],
        "columns": progress.columns._asdict(),
        "frozen": progress.frozen,
    }
    tensors = {} if progress.state is None else {"optimizer": progress.state}
    if progress.average:
        tensors["average"] = progress.average.vectors
    if H := progress.inverse_hessian:
        tensors |= {"inverse_hessian": H.triangle, "inverse_hessian.scale": np.array([H.scale])}
    return document, tensors | ({"pairs": np.stack(progress.pairs)} if progress.pairs else {})


def _decoded_progress(document: dict[str, Any], tensors: Tensors) -> Progress:
    kind, state, pairs = document["optimizer"], tensors.get("optimizer"), tensors.get("pairs")
    columns = {name: names and tuple(names) for name, names in document["columns"].items()}
    frozen = document["frozen"]
    progress = Progress(
        stream=document["random"],
        seed=_seed(document["seed"]),
        drawn_with=_seed(document["drawn_with"]),
        epochs=_count("epochs", document["epochs"]),
        kind=kind,
        state=state,
        steps=_count("steps", document["steps"]),
        missed_steps={name: _count(name, n) for name, n in document["missed_steps"].items()},
        pairs=() if pairs is None else tuple(np.array(pairs)),
        clocks=tuple(Clock(_count("a clock", n), a, b) for n, a, b in document["clocks"]),
        columns=Columns(**columns),
        frozen=tuple(frozen) if isinstance(frozen, list | tuple) else frozen,
    )
    if "inverse_hessian" in tensors:
        scale = tensors["inverse_hessian.scale"].item()
        H = InverseHessian(np.array(tensors["inverse_hessian"]), scale)
        progress = progress._replace(inverse_hessian=H)
    if "average" in tensors:
        steps = _count("averaged_steps", document["averaged_steps"])
        progress = progress._replace(average=Average(tensors["average"], steps))
    # NumPy checks the stream as the generator takes it.
    return progress._replace(stream=progress.random.bit_generator.state)


def _seed(stored: object) -> int | None:
    return None if stored is None else _arguments.whole("seed", stored, 0)


def _count(name: str, stored: object) -> int:
    """It must stay exact as a float, in which steps are numbered."""
    return int(_arguments.non_negative(name, _arguments.whole(name, stored, 0), below=2**53))


def _reordered(snapshot: Snapshot, reorder: Callable[[Array], Array]) -> Snapshot:
    """With `Plan.by_rows` or its inverse applied to each of the flat vectors."""
    architecture, theta, progress, run = snapshot
    if (state := progress.state) is not None:
        state = reorder(state)
    if average := progress.average:
        progress = progress._replace(average=average._replace(vectors=reorder(average.vectors)))
    if run and run.best is not None:
        run = run._replace(best=reorder(run.best))
    progress = progress._replace(state=state, pairs=tuple(map(reorder, progress.pairs)))
    return Snapshot(architecture, reorder(theta), progress, run)


def _refuse_inconsistent(snapshot: Snapshot) -> None:
    """Raise unless it is what training can leave."""
    architecture, theta, progress, run = snapshot
    plan, state, pairs = architecture.plan, progress.state, progress.pairs
    H, scale = progress.inverse_hessian or (None, 1.0)
    parts = {
        "parameters": [theta, run and run.best, progress.average and progress.average.vectors],
        "optimizer's state": [state, H, *pairs],
    }
    for name, arrays in parts.items():
        if not all(np.isfinite(array).all() for array in arrays if array is not None):
            raise ValueError(
                f"the {name} must be finite to be saved or loaded, got NaN or infinity"
            )

    spreads = [slot.view(theta) for name, slot in plan.slots.items() if name.endswith(".spread")]
    plan, kind = architecture.plan_with(architecture.checked_frozen(progress.frozen)), progress.kind
    vectors = soap.state_rows(plan) if kind == "soap" else STATE_VECTORS[kind]
    if vectors != (0 if state is None else len(state)):
        raise ValueError(f"the optimizer's state does not suit its kind, {kind!r}")
    count = sum(slot.size for slot in plan.learning.values())
    requirements = {
        "spreads must be above 0": all((spread > 0).all() for spread in spreads),
        "mean squares must not be negative": vectors < 2 or (state[1] >= 0).all(),
        "missed steps must be among the steps": all(
            count <= progress.steps for count in progress.missed_steps.values()
        ),
        "pairs must have positive curvature": progress.kind == "bfgs"
        or all(s @ y > 0 for s, y in pairs),
        "matrix must suit the parameters": H is None or len(H) == count * (count + 1) // 2,
        "matrix's scale must be above 0 and finite": 0 < scale < np.inf,
        "names must be one for each column": len(progress.columns.X or ()) in (0, plan.n_in),
    }
    if run:
        epochs, record = len(run.loss), run.record
        best_epoch = record["best_epoch"]
        requirements |= {
            "validation losses must be one for each epoch": len(run.validation_loss) in (0, epochs),
            "metric must be one for each epoch": len(run.metric) in (0, epochs),
            "best epoch must be in range": best_epoch is None or best_epoch in range(epochs),
            "best epoch must have parameters": best_epoch is None or run.best is not None,
            "settings must be a mapping": isinstance(record["settings"], dict),
            "chunks must be digests": isinstance(record["chunks"], dict | None),
            "digests must be mappings": all(
                isinstance(each, dict) for each in (record["digests"] or {}).values()
            ),
        }
    for requirement, is_met in requirements.items():
        if not is_met:
            raise ValueError(f"to be saved or loaded, the {requirement}")
