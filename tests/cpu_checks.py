"""Checks of the CPU's programs against the NumPy reference, and ways to reach each kind."""

import contextlib
import re
from unittest import mock

import fastbp
from fastbp_kernels.cpu.planning import scheduling

from .helpers import TOLERANCES, assert_close, assert_same_gradients, parameters


def check(case, dtype, **options):
    (X, y), network, reference = (
        case.data(),
        case.network("numba", dtype, **options),
        case.reference(),
    )
    tolerance, weights = TOLERANCES[dtype], case.sample_weight()
    got, wanted = (
        each.gradients(X, y, sample_weight=weights, inputs=True) for each in (network, reference)
    )
    assert_same_gradients(got, wanted, tolerance)
    assert_close(got.inputs, wanted.inputs, tolerance)
    assert_close(network.predict(X), reference.predict(X), tolerance)
    for each in (network, reference):
        optimizer = fastbp.SGD(0.01, 0.5, clip_norm=1)
        each.fit(
            X,
            y,
            epochs=1,
            batch_size=case.rows // 2 + 1,
            optimizer=optimizer,
            l2=0.1,
            shuffle=False,
            dropout=[0.1] * len(each.activation),
        )
    assert_close(parameters(network), parameters(reference), tolerance)


@contextlib.contextmanager
def shared_as(choose):
    """Batches are shared among threads as `choose(rows)` says, which no setting can ask for."""
    with mock.patch.object(scheduling, "sharing") as sharing:
        sharing.side_effect = lambda demand, rows, *_, **__: choose(rows)
        yield
    assert sharing.called, "the engine did not ask how to share its batches"


def packs_within_tiles(network, task, rows):
    """Whether blocks of the weights are packed just before their use, and not before the tiles."""
    tile = network.source(task, rows=rows).partition("for each tile")[2]
    return bool(re.search(r"Pack\(.*\n.*\n.*: theta", tile))
