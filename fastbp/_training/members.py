"""An ensemble's members: their own settings, and how threads and ranks share them out."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fastbp_kernels.engine import spans

from .._ranks import Ranks
from .loop import train_together
from .runs import Run
from .settings import FitSettings
from .threads import for_each


def train_members(runs: Sequence[Run], threads: int, ranks: Ranks, seconds: float) -> None:
    """Advance this rank's share of the runs, and then take the others from their ranks."""
    own = [i for i in range(ranks.rank, len(runs), ranks.size) if runs[i].is_running]
    lengths, groups = [len(run.history.loss) for run in runs], _groups([runs[i] for i in own])
    threads = min(threads, len(groups))
    for_each(
        lambda group, abandoned: train_together(group, seconds * threads / len(groups), abandoned),
        groups,
        threads,
    )
    if ranks.size > 1:
        news = ranks.gather({i: runs[i].state(since=lengths[i]) for i in own})
        for states in news[: ranks.rank] + news[ranks.rank + 1 :]:
            for i, state in states.items():
                runs[i].adopt(state)


def _groups(runs: list[Run]) -> list[list[Run]]:
    """Of runs that an engine trains in the same calls."""
    alike: dict[tuple[Hashable, int], list[Run]] = {}
    for run in runs:
        alike.setdefault(run.trainer.grouping(), []).append(run)
    return [group[span] for (_, most), group in alike.items() for span in spans(len(group), most)]


def settings_of_each(count: int, settings: FitSettings, hidden_layers: int) -> list[FitSettings]:
    """Checked settings for each of `count` members, from the keywords as the user gave them."""
    dropout, validation = settings.dropout, settings.validation
    is_listed = {
        "optimizer": isinstance(settings.optimizer, Iterable),
        "l2": isinstance(settings.l2, Iterable),
        "dropout": isinstance(dropout, Iterable) and not isinstance(dropout, tuple),
        "validation": isinstance(validation, list)
        and all(entry is None or isinstance(entry, tuple | float) for entry in validation),
        "rows": settings.rows is not None,
        "validation_rows": settings.validation_rows is not None,
    }
    listed = {
        name: _one_each(name, getattr(settings, name), count)
        for name in is_listed
        if is_listed[name]
    }
    rates = listed.get("dropout", [])
    if count == hidden_layers and all(map(np.isscalar, rates)) and len(set(rates)) > 1:
        by_member = [(rate,) * hidden_layers for rate in rates]
        raise ValueError(
            f"dropout={rates} could be for the {count} members or for the {count} hidden layers: "
            f"write {by_member} for the members, or {tuple(rates)} for the layers"
        )
    if not listed:
        return [settings.checked(hidden_layers)] * count
    return [
        settings._replace(**{name: each[i] for name, each in listed.items()}).checked(hidden_layers)
        for i in range(count)
    ]


def _one_each(argument: str, given: Any, count: int) -> list[Any]:
    entries = list(given) if isinstance(given, Iterable) else [given]
    if len(entries) != count:
        hint = ": a rate for each layer goes in a tuple" if argument == "dropout" else ""
        raise ValueError(
            f"{argument} must have an entry for each of the {count} members, "
            f"got {len(entries)}{hint}"
        )
    return entries
