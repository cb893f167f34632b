"""All of a network or an ensemble on the host, as files, pickles and copies pass it around."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastbp_kernels.aliases import Array

from .._architecture.architecture import Architecture, initial_parameters
from .progress import Progress


class RunRecord(NamedTuple):
    """What a checkpoint holds beyond the network."""

    loss: Array
    validation_loss: Array
    metric: Array
    best: Array | None
    """The parameters after the best epoch, or None."""
    record: Mapping[str, Any]
    """Plain data that says which run this is, and where it stands."""


class Snapshot(NamedTuple):
    """All of a network, on the host."""

    architecture: Architecture
    theta: Array
    progress: Progress
    run: RunRecord | None = None

    @np.errstate(over="ignore")
    def in_dtype(self, dtype: DTypeLike | None) -> "Snapshot":
        """What L-BFGS and BFGS have learned is in float64 either way."""
        if dtype is None:
            return self
        layers, hidden, loss, output, _, constants = self.architecture.arguments
        architecture = Architecture.checked(layers, hidden, loss, output, dtype, constants)
        plan, progress = architecture.plan, self.progress

        def converted(what: str, array: Array) -> Array:
            if not np.isfinite(result := array.astype(plan.dtype)).all():
                raise ValueError(
                    f"the {what} must be finite in {plan.dtype}, got {abs(array).max()}"
                )
            return result

        # A new network of these layers refuses a `Scaled` whose data the dtype cannot resolve.
        initial_parameters(plan, progress.random)
        theta = converted("parameters", self.theta)
        spreads = [slot for name, slot in plan.slots.items() if name.endswith(".spread")]
        if not all(slot.view(theta).all() for slot in spreads):
            raise ValueError(f"each spread of a Scaled must be above 0 in {plan.dtype}")
        if progress.state is not None:
            progress = progress._replace(state=converted("optimizer's state", progress.state))
        if average := progress.average:
            vectors = converted("parameters", average.vectors)
            progress = progress._replace(average=average._replace(vectors=vectors))
        return Snapshot(architecture, theta, progress)


class Members(NamedTuple):
    """All of an ensemble, on the host."""

    snapshots: list[Snapshot]
    diverged: list[bool]
