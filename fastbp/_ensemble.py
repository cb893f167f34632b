"""Many networks that train and predict as one, and the opening of files of either kind."""

from __future__ import annotations  # So that `help` shows the short names of types.

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

from numpy.typing import ArrayLike, DTypeLike

from fastbp_kernels.aliases import Array

from . import _arguments
from ._architecture.architecture import LossLike
from ._architecture.description import refuse_unlike
from ._architecture.formula_block import Formula
from ._backends import Placement
from ._calls.binding import joined
from ._data.columns import Columns, names_of, refuse_other_features, refuse_reordered_targets
from ._data.observations import ClassWeight, Given
from ._formulas import Activation, Loss
from ._network import Network, _placement
from ._operations import Backend
from ._row_functions import RowLoss
from ._state.drawing import redrawn
from ._state.snapshots import Members
from ._storage import files
from ._storage.files import PathLike
from ._to_function import to_function
from ._training.fit import fit
from ._training.history import History
from ._training.members import settings_of_each
from ._training.optimizers import Adam, Optimizer
from ._training.quasi_newton import QuasiNewton
from ._training.settings import BATCH_SIZE, FitSettings


class Ensemble:
    """Networks of one architecture that train at once: folds, sweeps, seeds and bags.

    Parameters
    ----------
    networks : sequence of Network, or one Network
        The members start as copies of these, on the first one's backend. Their `Scaled` layers
        may be of different data.
    count : int, optional
        With one network, how many members to make like it. Each draws new weights, with a seed
        that comes from the network's. Frozen layers keep theirs.

    Examples
    --------
    >>> ensemble = fastbp.Ensemble(fastbp.Network([3, 16, 1], seed=0), 5)
    >>> ensemble.predict(np.eye(3), each=True).shape
    (5, 3, 1)
    """

    _members: list[Network]
    _diverged: list[bool]

    def __init__(self, networks: Network | Iterable[Network], count: int | None = None) -> None:
        given = list(networks) if isinstance(networks, Iterable) else [networks]
        for network in given:
            if not isinstance(network, Network):
                raise TypeError(f"networks must hold Networks, got a {type(network).__name__}")
        if isinstance(networks, Network) == (count is None):
            raise TypeError("an Ensemble takes a list of networks, or one network and a count")
        snapshots = [network._model.snapshot() for network in given]
        refuse_unlike([snapshot.architecture for snapshot in snapshots])
        if count is not None:
            snapshots = redrawn(snapshots[0], _arguments.whole("count", count, 1))
        self._fill(Members(snapshots, [False] * len(snapshots)), given[0]._model.placement)

    @property
    def members(self) -> list[Network]:
        """A new list of the networks themselves: changing one changes the ensemble."""
        return list(self._members)

    @property
    def diverged(self) -> list[bool]:
        """For each member, whether its last fit diverged. The mean leaves those out."""
        return list(self._diverged)

    @property
    def frozen(self) -> int | list[str]:
        """What does not learn in any of the members, as for `Network.frozen`."""
        first, *others = each = [member.frozen for member in self._members]
        if any(other != first for other in others):
            raise ValueError(f"the members have different layers frozen, {each}: ask each of them")
        return first

    @frozen.setter
    def frozen(self, given: int | Iterable[str]) -> None:
        self._members[0].frozen = given
        for member in self._members[1:]:
            member.frozen = self._members[0].frozen

    def fit(
        self,
        X: ArrayLike | Iterable[Any],
        y: ArrayLike | None = None,
        *,
        rows: Iterable[ArrayLike | None] | None = None,
        validation_rows: Iterable[ArrayLike | None] | None = None,
        epochs: int = 20,
        batch_size: int | None = BATCH_SIZE,
        optimizer: Optimizer | QuasiNewton | Sequence[Optimizer | QuasiNewton] = Adam(),  # noqa: B008
        loss: LossLike | None = None,
        l2: float | Sequence[float] = 0.0,
        shuffle: bool = True,
        sample_weight: ArrayLike | None = None,
        class_weight: ClassWeight = None,
        mask: ArrayLike | None = None,
        dropout: float | Sequence[float | Sequence[float]] = 0.0,
        validation: float | Sequence[Any] | None = None,
        metric: str | Callable[[Array, Array], float] | None = None,
        patience: int | None = None,
        average: float = 0.0,
        callback: Callable[[list[History]], object] | None = None,
        progress_bar: bool | None = None,
        checkpoint: PathLike | None = None,
        resume: bool = False,
        restart: bool = False,
        comm: Any = None,
    ) -> list[History]:
        """Train every member in place, as `Network.fit` would train it alone, up to rounding.

        A member that diverges keeps its last whole epoch, and the others go on. The mean leaves it
        out until a later fit of it succeeds. After Ctrl-C or another error, each member is as one
        of its whole epochs left it, and some may be further on than others.
        `class_weight="balanced"` balances each member's own rows.

        Parameters
        ----------
        X, y : array-like
            As for `Network.fit`. The members share them.
        rows : sequence of array-like, optional
            For each member, the numbers of the rows that it trains on, which may repeat; or a
            boolean for each row. By default, all but its `validation_rows`.
        validation_rows : sequence of array-like, optional
            For each member, the rows on which its validation loss is taken.
        optimizer, l2
            One for all, or a list with one for each member.
        dropout, validation
            One for all, or a list with one for each member. A tuple goes to every member, so
            `dropout=(0.2, 0)` is by layer, and `dropout=[0.2, 0]` by member. With as many members
            as hidden layers that list is refused: give each member a tuple.
        epochs, batch_size, loss, shuffle, sample_weight, class_weight, mask
            As for `Network.fit`.
        metric, average, restart
            As for `Network.fit`.
        patience : int, optional
            Each member stops on its own.
        callback : callable, optional
            Called with the list of histories after each epoch. Returning True stops them all.
        progress_bar : bool, optional
            One bar shows the members' mean.
        checkpoint : str or path-like, optional
            One file for all, saved after each epoch. The same call resumes from it.
        resume : bool, default False
            As for `Network.fit`.
        comm : mpi4py communicator, optional
            Member i trains on rank i modulo their number. Each rank passes all the rows, starts
            from the first rank's members, and ends with all the members.

        Returns
        -------
        list of History

        Raises
        ------
        FloatingPointError
            If every member diverges.
        """
        settings = FitSettings(
            epochs=epochs,
            batch_size=batch_size,
            optimizer=optimizer,
            loss=loss,
            l2=l2,
            shuffle=shuffle,
            class_weight=class_weight,
            dropout=dropout,
            validation=validation,
            metric=metric,
            patience=patience,
            average=average,
            callback=callback,
            progress_bar=progress_bar,
            checkpoint=checkpoint,
            resume=resume,
            restart=restart,
            rows=rows,
            validation_rows=validation_rows,
        )
        models = [member._model for member in self._members]
        if hasattr(X, "shape") and names_of(X) is None:
            refuse_other_features(_columns(self._members))
        histories, given = [History() for _ in models], Given(X, y, sample_weight, mask)
        with contextlib.ExitStack() as stack:
            for model in models:
                stack.enter_context(model.trainer_lock())
            ranks = stack.enter_context(joined(models, comm))
            each = settings_of_each(len(models), settings, len(models[0].architecture.hidden))
            try:
                fit(models, each, given, histories, ranks=ranks, is_ensemble=True)
            finally:
                self._diverged = [
                    history.diverged or (before and not history.loss)
                    for history, before in zip(histories, self._diverged, strict=True)
                ]
        if all(history.diverged for history in histories):
            self._refuse_all_diverged()
        return histories

    def predict(self, X: ArrayLike, *, each: bool = False, logits: bool = False) -> Array:
        """The mean of the members' predictions, leaving out any that diverged.

        Parameters
        ----------
        X : array-like of shape (m, n_in)
        each : bool, default False
            Whether to give every member's instead, those that diverged included.
        logits : bool, default False
            As for `Network.predict`.

        Returns
        -------
        array of shape (m, n_out), or with `each` (members, m, n_out)
        """
        first, *others = members = self._members if each else self._in_mean()
        if names_of(X) is None:
            refuse_other_features(_columns(members))
        (backend, _), count = first._model.dispatcher.choose(X), 1 + len(others)
        with backend.active():
            result = first.predict(X, logits=logits)
            if each:
                every: Array = backend.module_of(result).empty((count, *result.shape), result.dtype)
                every[0] = result
                for i, member in enumerate(others, 1):
                    every[i] = member.predict(X, logits=logits)
                return every
            # Dividing first keeps a sum of large predictions from overflowing.
            result /= count
            for member in others:
                result += member.predict(X, logits=logits) / count
            return result

    def to_function(self, task: str = "predict") -> Callable[..., Array]:
        """A compiled function of one row that gives the members' mean, as `predict` does.

        Parameters
        ----------
        task
            As for `Network.to_function`.

        Returns
        -------
        callable

        Examples
        --------
        >>> f = fastbp.Ensemble(fastbp.Network([3, 16, 2]), 5).to_function()
        >>> f([0.1, 0.2, 0.3]).shape
        (2,)
        """
        return to_function([member._model for member in self._exported()], task)

    def to(
        self,
        backend: str | Backend | None = None,
        *,
        dtype: DTypeLike | None = None,
        **placement: Any,
    ) -> Self:
        """A copy with the state of its training, on another backend or in another dtype if asked.

        Parameters
        ----------
        backend, dtype, **placement
            As for `Network.to`.

        Returns
        -------
        Ensemble
        """
        moved = self._members[0].to(backend, **placement)
        snapshots, diverged = self._stored()
        converted = Members([snapshot.in_dtype(dtype) for snapshot in snapshots], diverged)
        return self._of(converted, moved._model.placement)

    def save(self, path: PathLike, *, training: bool = True) -> None:
        """Write one safetensors file, atomically. `fastbp.load` opens it, and training can go on.

        Parameters
        ----------
        path, training
            As for `Network.save`.
        """
        files.write(path, self._stored(training))

    def __len__(self) -> int:
        return len(self._members)

    def __repr__(self) -> str:
        return f"Ensemble({self._members[0]!r}, {len(self)})"

    def __getstate__(self) -> dict[str, Any]:
        return {"members": self._members, "diverged": self._diverged}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        self._members, self._diverged = stored["members"], stored["diverged"]

    def __copy__(self) -> Self:
        return self.to(self._members[0]._model.placement.backend)

    @classmethod
    def _of(cls, stored: Members, placement: Placement) -> Self:
        ensemble = object.__new__(cls)
        ensemble._fill(stored, placement)
        return ensemble

    def _fill(self, stored: Members, placement: Placement) -> None:
        # Equal architectures become one object, whose plan is made once and compares quickly.
        first, self._members = stored.snapshots[0].architecture, []
        for snapshot in stored.snapshots:
            if snapshot.architecture == first:
                snapshot = snapshot._replace(architecture=first)
            self._members.append(Network._of(snapshot, placement))
        self._diverged = list(stored.diverged)

    def _stored(self, training: bool = True) -> Members:
        return Members(
            [member._model.snapshot(training) for member in self._members], self.diverged
        )

    def _in_mean(self) -> list[Network]:
        if all(self._diverged):
            self._refuse_all_diverged()
        members = [m for m, lost in zip(self._members, self._diverged, strict=True) if not lost]
        refuse_reordered_targets(_columns(members))
        return members

    def _exported(self) -> list[Network]:
        """The members of the mean, for a function that takes columns by position."""
        refuse_other_features(_columns(members := self._in_mean()))
        return members

    def _refuse_all_diverged(self) -> None:
        raise FloatingPointError(
            "every member diverged, and each is as its last whole epoch left it: fit again with a "
            "lower learning rate, with clip_norm, or with X and y standardised by Scaled layers"
        )


def _columns(members: Sequence[Network]) -> list[Columns]:
    return [member._model.progress.columns for member in members]


def load(
    path: PathLike,
    backend: str | Backend = "auto",
    *,
    formulas: Iterable[Activation | Loss | RowLoss | Formula] = (),
    threads: int | None = None,
    device: int | None = None,
    precision: str = "full",
) -> Network | Ensemble:
    """Open a saved network or ensemble, or a checkpoint as it was after its last epoch.

    Parameters
    ----------
    path : str or path-like
    backend, threads, device, precision
        As for `Network`.
    formulas : iterable of Activation, Loss, RowLoss or Formula, optional
        The custom ones that the network uses. Files hold no code, so each must have the name and
        give the values that it did.

    Returns
    -------
    Network or Ensemble
        Whichever was saved.

    Examples
    --------
    >>> fastbp.Network([3, 16, 1]).save("network.safetensors")
    >>> fastbp.load("network.safetensors").layers
    [3, 16, 1]
    """
    stored, placement = files.read(path, formulas), _placement(backend, threads, device, precision)
    if isinstance(stored, Members):
        return Ensemble._of(stored, placement)
    return Network._of(stored, placement)
