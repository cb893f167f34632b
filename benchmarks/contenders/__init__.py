"""One module for each library. Each has `forms(workload, task, device)`.

That gives the ways in which the library can do the task, by name. A form is a call that returns
once the work is done: with the gradients of every W and then every b, with the epoch's mean
loss, or with the predictions.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from ..workloads import EPOCHS

Forms: TypeAlias = dict[str, Callable[[], Any]]

CHUNKS = (2048, 4096)
"""Cutting a batch by hand into this many rows keeps a peer's activations in cache."""


def chunk_sizes(rows: int, device: str) -> list[int]:
    return [rows, *(size for size in CHUNKS if size < rows and device == "cpu")]


def named(name: str, chunk: int, rows: int) -> str:
    return name if chunk == rows else f"{name}, chunks of {chunk}"


def over_epochs(forms: Forms) -> Forms:
    """From forms that take one epoch, those of the task "epochs". Each gives its first loss."""

    def repeated(epoch: Callable[[], Any]) -> Callable[[], Any]:
        return lambda: [epoch() for _ in range(EPOCHS)][0]  # noqa: RUF015

    return {name: repeated(epoch) for name, epoch in forms.items()}
