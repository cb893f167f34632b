"""Networks as safetensors files. `docs/files.md` gives the format."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from fastbp_kernels.aliases import Array
from fastbp_kernels.graph.plan import Plan

from .architecture import Architecture
from .description import Refusal, architecture_from, custom_formulas, describe, refuse_unlike
from .migrations import from_version_2
from .progress import Progress
from .saving import refuse_special, write_atomically
from .snapshots import Members, Run, Snapshot, refuse_inconsistent, reordered

FORMAT, VERSION = "fastbp", 3
TENSOR_TYPES = {"float32": "F32", "float64": "F64"}

PathLike: TypeAlias = str | os.PathLike[str]
Documents: TypeAlias = dict[str, Any]
Tensors: TypeAlias = dict[str, Array]


def parameter_tensors(plan: Plan, theta: Array) -> Tensors:
    """Views of a flat vector that is `by_rows`, by the names that they have in a file."""
    return {name: theta[s.start : s.stop].reshape(s.shape) for name, s in plan.slots.items()}


def write(path: PathLike, stored: Snapshot | Members, *, tidy: bool = True) -> None:
    """`tidy` is as for `write_atomically`."""
    documents: Documents = {}
    tensors: Tensors = {}
    if isinstance(stored, Members):
        documents["ensemble"] = {"diverged": stored.diverged}
        by_prefix = {f"members.{i}.": snapshot for i, snapshot in enumerate(stored.snapshots)}
    else:
        by_prefix = {"": stored}
    for prefix, snapshot in by_prefix.items():
        if not np.isfinite(snapshot.theta).all():
            raise ValueError(f"the parameters must be finite to be saved: {path} is as it was")
        for everyones, own in zip((documents, tensors), _encoded(snapshot), strict=True):
            everyones.update({prefix + name: value for name, value in own.items()})
    metadata = {name: json.dumps(document) for name, document in documents.items()}
    metadata |= {"format": FORMAT, "version": str(VERSION)}
    write_atomically(Path(path), safetensors.numpy.save(tensors, metadata), tidy=tidy)


def read(
    path: PathLike, formulas: Iterable[object] = (), like: Architecture | None = None
) -> Snapshot | Members:
    """With `like`, a file of one network must have that architecture."""
    refuse_special(Path(path))
    Path(path).open("rb").close()  # For Python's own errors, which name the path.
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            return _contents(file, list(formulas), like)
    except Refusal as refusal:
        raise ValueError(f"{path} {refusal}") from None
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short, or is not a safetensors file: {error}") from None
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise ValueError(f"{path} is inconsistent: {error!r}") from None


def _encoded(snapshot: Snapshot) -> tuple[Documents, Tensors]:
    architecture, theta, progress, run = reordered(snapshot, snapshot.architecture.plan.by_rows)
    training, tensors = progress.stored()
    documents = {"architecture": describe(architecture), "training": training}
    tensors |= parameter_tensors(architecture.plan, theta)
    if run:
        documents["run"] = dict(run.record)
        tensors |= {"history.loss": run.loss, "history.validation_loss": run.validation_loss}
        tensors |= {} if run.best is None else {"best": run.best}
    return documents, tensors


class _MemberFile:
    """One member's part of an ensemble's file, which reads as a network's whole file does."""

    def __init__(self, file: Any, prefix: str) -> None:
        self._file, self._prefix = file, prefix
        self.names: list[str] = []
        self.metadata: dict[str, str] = {}

    def keys(self) -> list[str]:
        return self.names

    def get_slice(self, name: str) -> Any:
        return self._file.get_slice(self._prefix + name)

    def get_tensor(self, name: str) -> Any:
        return self._file.get_tensor(self._prefix + name)


def _contents(file: Any, formulas: list[object], like: Architecture | None) -> Snapshot | Members:
    metadata = file.metadata() or {}
    if metadata.get("format") != FORMAT:
        raise Refusal("is a safetensors file, but not one that fastbp saved")
    if not 1 <= (version := int(metadata["version"])) <= VERSION:
        raise Refusal(
            f"has format version {version}, and this fastbp reads up to {VERSION}: upgrade it"
        )
    if like:
        formulas = custom_formulas(like)
    if "ensemble" not in metadata:
        return _snapshot(file, metadata, version, formulas, like)

    diverged = [bool(flag) for flag in json.loads(metadata["ensemble"])["diverged"]]
    parts = {str(i): _MemberFile(file, f"members.{i}.") for i in range(len(diverged))}
    for key in list(file.keys()):
        _, number, name = key.split(".", 2)
        parts[number].names.append(name)
    for key in (key for key in metadata if key.startswith("members.")):
        _, number, name = key.split(".", 2)
        parts[number].metadata[name] = metadata[key]
    snapshots = [_snapshot(part, part.metadata, version, formulas, None) for part in parts.values()]
    refuse_unlike([snapshot.architecture for snapshot in snapshots])
    return Members(snapshots, diverged)


def _snapshot(
    file: Any,
    metadata: Mapping[str, str],
    version: int,
    formulas: list[object],
    like: Architecture | None,
) -> Snapshot:
    architecture = architecture_from(json.loads(metadata["architecture"]), formulas)
    if like and describe(architecture) != describe(like):
        raise Refusal(f"is of another architecture, {describe(architecture)}")

    plan, training = architecture.plan, json.loads(metadata["training"])
    parameters = _checked_tensors(file, plan)
    theta = np.empty(plan.size, plan.dtype)
    for name, view in parameter_tensors(plan, theta).items():
        view[...] = file.get_tensor(name)
    tensors = {name: file.get_tensor(name) for name in set(file.keys()) - parameters}
    if version == 1:
        progress = Progress.from_version_1(training, tensors.get("optimizer"))
    else:
        progress = Progress.restored(training, tensors)
    snapshot = Snapshot(architecture, theta, progress, _run(metadata, tensors))
    refuse_inconsistent(snapshot)
    if version < 3:
        snapshot = from_version_2(snapshot)
    return reordered(snapshot, plan.as_laid_out)


def _checked_tensors(file: Any, plan: Plan) -> set[str]:
    """The parameters' names, once every tensor is known to fit. Nothing is allocated before that.

    The library has checked the header against the file's length, so its shapes are real.
    """
    own, size, any_length = TENSOR_TYPES[plan.dtype.name], plan.size, None
    required = {name: (own, slot.shape) for name, slot in plan.slots.items()}
    allowed = required | {
        "optimizer": (own, (any_length, size)),
        "pairs": ("F64", (any_length, 2, size)),
        "best": (own, (size,)),
        "history.loss": ("F64", (any_length,)),
        "history.validation_loss": ("F64", (any_length,)),
    }
    names = set(file.keys())

    def fits(name: str) -> bool:
        (dtype, shape), found = allowed[name], file.get_slice(name)
        lengths = zip(shape, found.get_shape(), strict=True)
        same_kind = (found.get_dtype(), len(found.get_shape())) == (dtype, len(shape))
        return same_kind and all(wanted in (length, any_length) for wanted, length in lengths)

    for name in sorted(names | set(required)):
        if not (name in names and name in allowed and fits(name)):
            raise Refusal(f"is inconsistent: its tensor {name!r} is missing or does not fit")
    return set(required)


def _run(metadata: Mapping[str, str], tensors: Tensors) -> Run | None:
    if "run" in metadata:
        losses = tensors["history.loss"], tensors["history.validation_loss"]
        return Run(*losses, tensors.get("best"), dict(json.loads(metadata["run"])))
    if "history" not in metadata:
        return None
    # Version 1 kept the losses as text, and no record of the data or the settings.
    history = json.loads(metadata["history"])
    return Run(
        loss=np.array(history["loss"], np.float64),
        validation_loss=np.array(history["validation_loss"], np.float64),
        best=tensors.get("best"),
        record={"best_epoch": history["best_epoch"]},
    )
