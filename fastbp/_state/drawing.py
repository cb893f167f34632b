"""New networks, with their first weights."""

import secrets

import numpy as np

from fastbp_kernels.graph.slots import Aside, Role

from .._architecture.architecture import Architecture, initial_parameters
from .progress import Progress
from .snapshots import Snapshot


def drawn(architecture: Architecture, seed: int | None) -> Snapshot:
    return _drawn(architecture, secrets.randbits(64) if seed is None else seed, seed is not None)


def redrawn(original: Snapshot, count: int) -> list[Snapshot]:
    """What `drawn` gives for each of so many seeds, but with the original's frozen layers."""
    architecture, before = original.architecture, original.progress
    plan = architecture.plan_with(before.frozen)
    kept = [s for s in plan.slots.values() if s.layer < plan.frozen or s.name in plan.frozen_slots]
    # Frozen weights were trained on the original's Fourier frequencies. Those do not learn, so a
    # user cannot list them in `frozen`.
    if before.frozen:
        kept += [slot for slot in plan.slots.values() if slot.role == Role.FIXED]
    snapshots = []
    for seed in np.random.SeedSequence(before.seed).generate_state(count, np.uint64).tolist():
        new = _drawn(architecture, seed, is_chosen=before.seed is not None)
        for slot in kept:
            slot.view(new.theta)[...] = slot.view(original.theta)
        progress = new.progress._replace(columns=before.columns, frozen=before.frozen)
        snapshots.append(new._replace(progress=progress))
    return snapshots


def without_drawn_biases(snapshot: Snapshot) -> Snapshot:
    """As the same program would have had it when format 3 was current, and hidden biases were 0."""
    plan, seed, theta = snapshot.architecture.plan, snapshot.progress.seed, snapshot.theta.copy()
    if seed is not None:
        first = initial_parameters(plan, np.random.default_rng(seed))
        for slot in (slot for slot in plan.slots.values() if isinstance(slot.initialise, Aside)):
            slot.view(theta)[slot.view(theta) == slot.view(first)] = 0
    return snapshot._replace(theta=theta)


def _drawn(architecture: Architecture, seed: int, is_chosen: bool) -> Snapshot:
    """A seed that the user has not chosen will be another when the program runs again."""
    random = np.random.default_rng(seed)
    theta = initial_parameters(architecture.plan, random)
    progress = Progress(
        random.bit_generator.state,
        seed=seed if is_chosen else None,
        drawn_with=None if is_chosen else seed,
        columns=architecture.columns,
    )
    return Snapshot(architecture, theta, progress)
