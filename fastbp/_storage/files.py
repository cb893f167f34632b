"""Networks as safetensors files. `docs/files.md` gives the format."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors
import safetensors.numpy

from fastbp_kernels.aliases import AnyArray, Array
from fastbp_kernels.graph.plan import Plan

from .._architecture.architecture import Architecture
from .._architecture.description import Refusal, architecture_from, describe, refuse_unlike
from .._state.snapshots import Members, Snapshot
from .documents import decoded, encoded
from .migrations import VERSION, Documents, Tensors, upgrade_description
from .saving import open_for_reading, write_atomically

FORMAT = "fastbp"
HEADER_CHARACTERS = 1 << 20
"""Longer documents go in a tensor, since safetensors limits the size of its header."""

TENSOR_TYPES = {"float32": "F32", "float64": "F64"}

PathLike: TypeAlias = str | os.PathLike[str]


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
    first = next(iter(by_prefix.values()))
    for prefix, snapshot in by_prefix.items():
        if snapshot is first or snapshot.architecture is not first.architecture:
            documents[f"{prefix}architecture"] = describe(snapshot.architecture)
        theta, own_documents, own_tensors = encoded(snapshot)
        own_tensors |= parameter_tensors(snapshot.architecture.plan, theta)
        documents |= {prefix + name: document for name, document in own_documents.items()}
        tensors |= {prefix + name: tensor for name, tensor in own_tensors.items()}
    metadata = {name: json.dumps(document) for name, document in documents.items()}
    if sum(map(len, metadata.values())) > HEADER_CHARACTERS:
        tensors["documents"], metadata = np.frombuffer(json.dumps(metadata).encode(), np.uint8), {}
    metadata |= {"format": FORMAT, "version": str(VERSION)}
    write_atomically(Path(path), safetensors.numpy.save(tensors, metadata), tidy=tidy)


def read(path: PathLike, formulas: Iterable[object] = ()) -> Snapshot | Members:
    # This gives Python's own errors, which name the path, and on Windows it keeps writers out.
    opened = open_for_reading(Path(path))
    try:
        with opened, safetensors.safe_open(os.fspath(path), "numpy") as file:
            return _contents(file, list(formulas))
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


class _Entry:
    """One network's tensors and documents, which in an ensemble's file have a prefix."""

    def __init__(self, file: Any, prefix: str) -> None:
        self._file, self._prefix = file, prefix
        self.names: set[str] = set()
        self.texts: dict[str, str] = {}

    def header(self, name: str) -> tuple[str, list[int]]:
        """A tensor's type and shape."""
        found = self._file.get_slice(self._prefix + name)
        return found.get_dtype(), found.get_shape()

    def tensor(self, name: str) -> AnyArray:
        return self._file.get_tensor(self._prefix + name)


def _contents(file: Any, formulas: list[object]) -> Snapshot | Members:
    metadata, names = file.metadata() or {}, set(file.keys())
    if metadata.get("format") != FORMAT:
        raise Refusal("is a safetensors file, but not one that fastbp saved")
    if not 1 <= (version := int(metadata["version"])) <= VERSION:
        raise Refusal(
            f"has format version {version}, and this fastbp reads up to {VERSION}: upgrade it"
        )
    if "documents" in names:
        metadata |= json.loads(file.get_tensor("documents").tobytes())
        names.remove("documents")
    if "ensemble" not in metadata:
        entry = _Entry(file, "")
        entry.names, entry.texts = names, metadata
        return _snapshot(entry, _architecture(entry, formulas, version), version)

    diverged = [bool(flag) for flag in json.loads(metadata["ensemble"])["diverged"]]
    entries = {str(i): _Entry(file, f"members.{i}.") for i in range(len(diverged))}
    for key in names:
        _, number, name = key.split(".", 2)
        entries[number].names.add(name)
    for key in (key for key in metadata if key.startswith("members.")):
        _, number, name = key.split(".", 2)
        entries[number].texts[name] = metadata[key]
    first, snapshots = _architecture(entries["0"], formulas, version), []
    for number, entry in entries.items():
        has_own = number != "0" and "architecture" in entry.texts
        architecture = _architecture(entry, formulas, version) if has_own else first
        snapshots.append(_snapshot(entry, architecture, version))
    refuse_unlike([snapshot.architecture for snapshot in snapshots])
    return Members(snapshots, diverged)


def _architecture(entry: _Entry, formulas: list[object], version: int) -> Architecture:
    upgrade_description(version, document := json.loads(entry.texts["architecture"]), formulas)
    return architecture_from(document, formulas, lambda plan: _check_tensors(entry, plan))


def _snapshot(entry: _Entry, architecture: Architecture, version: int) -> Snapshot:
    _check_tensors(entry, plan := architecture.plan)
    theta = np.empty(plan.size, plan.dtype)
    for name, view in parameter_tensors(plan, theta).items():
        view[...] = entry.tensor(name)
    names = entry.texts.keys() & {"training", "run", "history"}
    documents = {name: json.loads(entry.texts[name]) for name in names}
    tensors = {name: entry.tensor(name) for name in entry.names - set(plan.slots)}
    return decoded(version, architecture, theta, documents, tensors)


def _check_tensors(entry: _Entry, plan: Plan) -> None:
    """Raise unless every tensor fits the plan. Nothing may be allocated before this.

    The library has checked the header against the file's length, so its shapes are real.
    """
    own, size, any_length = TENSOR_TYPES[plan.dtype.name], plan.size, None
    required = {name: (own, slot.shape) for name, slot in plan.slots.items()}
    allowed = required | {
        "optimizer": (own, (any_length, size)),
        "pairs": ("F64", (any_length, 2, size)),
        "inverse_hessian": ("F64", (any_length,)),
        "inverse_hessian.scale": ("F64", (1,)),
        "average": (own, (2, size)),
        "best": (own, (size,)),
        "history.loss": ("F64", (any_length,)),
        "history.metric": ("F64", (any_length,)),
        "history.validation_loss": ("F64", (any_length,)),
    }

    def fits(name: str) -> bool:
        (dtype, shape), (found_dtype, found_shape) = allowed[name], entry.header(name)
        lengths = zip(shape, found_shape, strict=True)
        same_kind = (found_dtype, len(found_shape)) == (dtype, len(shape))
        return same_kind and all(wanted in (length, any_length) for wanted, length in lengths)

    for name in sorted(entry.names | set(required)):
        if not (name in entry.names and name in allowed and fits(name)):
            raise Refusal(f"is inconsistent: its tensor {name!r} is missing or does not fit")
