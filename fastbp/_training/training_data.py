"""The arrays of one call of `fit`: matched, checked and staged once, for all of its networks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastbp_kernels.aliases import Array
from fastbp_kernels.backend import on_host
from fastbp_kernels.engine import Rows
from fastbp_kernels.formulas.rows import RowwiseLoss
from fastbp_kernels.graph.plan import Plan

from .._calls.binding import matched_rows
from .._data import temporary
from .._data.chunks import Chunks
from .._data.columns import Columns, ElementError
from .._data.datasets import Dataset, Resident, Subset
from .._data.inputs import is_on_disk
from .._data.lazy import is_mapped, is_stored
from .._data.observations import (
    Given,
    Observations,
    has_classes,
    observe,
    refuse_bad_rows,
    row_indices,
    selected,
    shaped_rows,
    split,
)
from .._data.on_disk import OnDisk, fits_in_window, is_read_only, loaded
from .._data.shards import Shard
from .._ranks import Ranks
from .._state.engines import EngineChoice
from .settings import FitSettings


class TrainingData:
    """Gives each network its data sets, which share one copy of the rows."""

    def __init__(
        self,
        given: Given,
        settings: Sequence[FitSettings],
        plan: Plan,
        choice: EngineChoice,
        columns: Columns,
        ranks: Ranks,
    ) -> None:
        """`settings` are those of all the networks, and `columns` the names that they know."""
        self._given, self._settings, self._plan = given, settings, plan
        self._choice, self._ranks = choice, ranks
        self.has_chunks = given.y is None and not _is_whole(given.X, choice.engine(plan).plan)
        if self.has_chunks:
            for each in settings:
                each.check_chunks(*given, networks=len(settings), has_ranks=ranks.size > 1)
        columns = ranks.share(columns.learned(given.X, given.y))
        self._reader = _ArrayReader(plan, choice, columns, settings[0].class_weight, ranks)
        self._made: dict[object, Dataset] = {}

    @property
    def columns(self) -> Columns:
        return self._reader.columns

    def datasets(self, settings: FitSettings, seed: int | None) -> tuple[Dataset, Dataset | None]:
        """One network's training rows, and its validation rows if it has any."""
        share, held_out = settings.validation_share, None
        if settings.validation is not None and not share:
            held_out = self._validation(settings.validation)
        if settings.rows is None and settings.validation_rows is None and not share:
            return self._shared_out(self._all_rows()), held_out

        whole = self._indexable_rows()
        count = len(whole.given.X)
        indices = np.arange(count)
        if settings.validation_rows is not None:
            held = row_indices("validation_rows", on_host(settings.validation_rows), count)
            held_out = self._subset(whole, "validation_rows", held)
            indices = np.delete(indices, held)
        if settings.rows is not None:
            indices = row_indices("rows", on_host(settings.rows), count)
        if share:
            # With no seed the split is still the same in every call, or held-out rows would leak.
            seed = self._ranks.share(seed or 0)
            indices, held = split(self._plan, self._with_own_classes(whole), indices, share, seed)
            held_out = self._subset(whole, f"validation={share}", held)
            # Training does not read these rows, so it would change the network before they fail.
            try:
                for rows in held_out.pieces():
                    refuse_bad_rows(self._reader.plan, rows)
            except ElementError:
                held_out.checked_rows()  # Its error has the row's number in X.
            self._ranks.wait()
        return self._shared_out(self._subset(whole, "rows", indices)), held_out

    def reread(self) -> None:
        """Check and copy the user's arrays again, since a callback may have edited them."""
        for data in self._made.values():
            data.reread()

    def _all_rows(self) -> Dataset:
        if "all" in self._made:
            return self._made["all"]
        first, plan, choice, X = self._settings[0], self._plan, self._choice, self._given.X
        read = functools.partial(self._reader.read, self._given)
        data: Dataset
        if self.has_chunks:
            is_rereadable = first.epochs > 1 or isinstance(X, Sequence)
            data = Chunks(X, self._reader.read_chunk, choice.for_plan(plan), is_rereadable)
        else:
            observations = read()
            engine, rows = choice.engine(plan, observations.rows), observations.rows
            is_stored_rows = is_on_disk(rows.arrays)
            if is_stored_rows and not fits_in_window(engine, rows):
                data = OnDisk(engine, observations, read)
            else:
                if is_stored_rows:
                    observations = loaded(observations)
                    read = functools.partial(self._reader.read, self._given, fetch=loaded)
                gathers = any(s.shuffles(observations.total) for s in self._settings)
                gathers |= bool(first.epoch_order)
                data = Resident(engine, observations, read, gathers, first.epoch_order)
        return self._keep("all", data)

    def _indexable_rows(self) -> Dataset:
        """All the rows, where any of them is quick to reach."""
        if "indexable" in self._made:
            return self._made["indexable"]
        read = functools.partial(self._reader.read, self._given)
        if self._balances:
            read()  # It checks `class_weight`.
        read = functools.partial(read, weighs_classes=not self._balances, fetch=_mapped)
        observations = read()
        engine = self._choice.engine(self._plan, observations.rows)
        return self._keep("indexable", Resident(engine, observations, read, gathers=True))

    @property
    def _balances(self) -> bool:
        """Whether classes are balanced, which is done among each network's own rows."""
        return isinstance(self._settings[0].class_weight, str)

    def _with_own_classes(self, whole: Dataset) -> Rows:
        """The rows as the network's own loss reads them, so that no `loss=` moves the share."""
        rows = whole.given
        if self._reader.plan.loss is self._plan.loss or not has_classes(self._plan):
            return rows
        try:
            if len(rows.X):
                own = shaped_rows(
                    self._plan, self._choice.backend, Given(*rows[:2], mask=rows.mask)
                )
                observe(self._plan, self._choice.backend, own)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "a classifier's share for validation is taken from each class, so y must suit its "
                f"own loss, or else validation must be (X, y): {error}"
            ) from None
        return rows

    def _shared_out(self, data: Dataset) -> Dataset:
        return data if self._ranks.size == 1 else self._keep(len(self._made), Shard(data))

    def _subset(self, whole: Dataset, argument: str, indices: Array) -> Dataset:
        plan, backend = self._reader.plan, self._choice.backend
        balances, ranks = self._balances, self._ranks

        def read() -> Observations:
            own = selected(plan, backend, whole.observations, indices, balances, ranks)
            if not own.total:
                raise ValueError(f"{argument} must pick at least one row, got none")
            if own.total_weight == 0:
                raise ValueError(f"{argument} must pick some weight, got only rows that weigh 0")
            return own

        return self._keep(len(self._made), Subset(whole, read))

    def _validation(self, arrays: Sequence[Any]) -> Dataset:
        if (key := tuple(map(id, arrays))) in self._made:
            return self._made[key]
        # With chunks, the names of columns may first come with these rows.
        read = functools.partial(self._reader.read_validation, arrays, self.has_chunks)
        held_out = read()
        return self._keep(
            key, Resident(self._choice.engine(self._plan, held_out.rows), held_out, read)
        )

    def _keep(self, key: object, data: Dataset) -> Dataset:
        self._made[key], data.ranks = data, self._ranks
        return data


class _ArrayReader:
    """Matches frames' columns by name, and checks arrays. It learns the names as they come."""

    def __init__(
        self, plan: Plan, choice: EngineChoice, columns: Columns, class_weight: Any, ranks: Ranks
    ) -> None:
        self.plan, self.backend, self.columns = choice.engine(plan).plan, choice.backend, columns
        self._class_weight, self._ranks = class_weight, ranks

    def read(
        self,
        given: Given,
        weighs_classes: bool = True,
        fetch: Callable[[Observations], Observations] | None = None,
    ) -> Observations:
        """`fetch` makes any copies that are needed."""
        class_weight, y = self._class_weight if weighs_classes else None, given.y
        try:
            rows = matched_rows(self.plan, self.backend, self.columns, given, self._ranks)
            observations = observe(self.plan, self.backend, rows, class_weight, self._ranks)
        except ElementError as error:
            Columns.of(*self.columns.matched(given.X, y)).add_name(error)
            raise
        axes = len(y.shape) if hasattr(y, "shape") else np.ndim(y)
        observations = observations._replace(
            y_is_vector=axes == 1, is_read_only=is_read_only(given.X)
        )
        return fetch(observations) if fetch else observations

    def read_chunk(self, *arrays: Any) -> Observations:
        chunk = Given(*arrays)
        self.columns = self.columns.learned(chunk.X, chunk.y)
        return self.read(chunk)

    def read_validation(self, arrays: Sequence[Any], learns_names: bool) -> Observations:
        try:
            held_out = self.read_chunk(*arrays) if learns_names else self.read(Given(*arrays))
            held_out.positive_weight  # noqa: B018 (It raises if the rows weigh nothing.)
            refuse_bad_rows(self.plan, held_out.rows)
            self._ranks.wait()
        except (TypeError, ValueError) as error:
            error.args = (f"in validation, {error}",)
            raise
        return held_out


def _mapped(observations: Observations) -> Observations:
    """With a temporary copy of each array on disk whose rows are slow to pick."""
    rows = observations.rows.map(
        lambda a: temporary.mapped_copy(a) if is_stored(a) and not is_mapped(a) else a
    )
    return observations._replace(rows=rows)


def _is_whole(X: Any, plan: Plan) -> bool:
    """Whether an X that has no y is all the rows, for a loss that may need none."""
    has_tuples = isinstance(X, Sequence) and any(
        isinstance(item, tuple) and np.ndim(item[0]) for item in X[:1]
    )
    is_array = hasattr(X, "shape") or (isinstance(X, Sequence) and not has_tuples)
    return isinstance(plan.loss, RowwiseLoss) and is_array
