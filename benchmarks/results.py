"""The files of a comparison: its table, its chart and every timing. Several runs can be merged."""

import dataclasses
import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from .contenders.ours import IN_FULL, NUMBA
from .harness import Timing
from .report import Race, chart, markdown_header, markdown_row, milliseconds, sweep_chart
from .workloads import NAMED, Workload


class Setup(NamedTuple):
    """What a run's table and chart need besides its timings."""

    machine: str
    remarks: str
    backends: list[str]
    peak_flops: float | None
    """In a second. It is measured only where there are peers."""
    is_sweep: bool


def backend_cells(race: Race, setup: Setup) -> dict[str, str]:
    """A row of the table, by its columns' titles."""
    workload = race.workload
    is_named = workload.name in NAMED and not setup.is_sweep
    cells = {"task": race.task, "workload": workload.name if is_named else workload.describe()}
    seconds = {name: race.seconds(f"fastbp {name}") for name in setup.backends}
    cells |= {f"{name}, ms": milliseconds(seconds[name]) for name in seconds}
    cells["best NumPy, ms"] = milliseconds(race.numpy_seconds())
    for name in setup.backends[:-1]:
        cells[f"{name} over that"] = f"{race.numpy_seconds() / seconds[name]:.1f}×"
    if workload.precision != "full":
        cells["over its own float32"] = f"{race.seconds(IN_FULL) / race.seconds(NUMBA):.2f}×"
    return cells


def peer_cells(race: Race, peak_flops: float) -> dict[str, str]:
    workload, peer = race.workload, race.fastest_peer()
    limit = peak_flops / (2 if workload.dtype == "float64" else 1)
    has_peer = not math.isnan(race.seconds(peer))
    return {
        "fastest peer, ms": milliseconds(race.seconds(peer)) if has_peer else "–",
        "which": peer,
        "ratio": f"{race.speed_up(NUMBA):.2f}×" if has_peer else "–",
        "of peak": f"{workload.flops(race.task) / race.seconds(NUMBA) / limit:.0%}",
    }


def write(setup: Setup, races: Iterable[Race], out: Path) -> None:
    """Print each race's row as it ends, and leave the files in `out`."""
    lines: list[str] = []
    finished: list[Race] = []

    def say(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        (out / "table.md").write_text("\n".join([*lines, ""]), encoding="utf-8")

    say(f"{setup.machine}. {setup.remarks}\n")
    for race in races:
        cells = backend_cells(race, setup)
        if setup.peak_flops:
            cells |= peer_cells(race, setup.peak_flops)
        if not finished:
            say(markdown_header(*cells))
        say(markdown_row(*cells.values()))
        finished.append(race)
        save(setup, finished, out)

    contested = [race for race in finished if not math.isnan(race.speed_up(NUMBA))]
    if ratios := [race.speed_up(NUMBA) for race in contested]:
        mean = statistics.geometric_mean(ratios)
        say(f"\nGeometric mean {mean:.2f}×, lowest {min(ratios):.2f}×.")
    for workload, task, timings in finished:
        for timing in timings:
            if timing.failure:
                say(f"\n{timing.form} failed at {task} on {workload.name}: {timing.failure:.200}")

    if not (setup.is_sweep or contested):
        return
    if not find_spec("matplotlib"):
        print('\nThe chart needs Matplotlib: pip install ".[plot]"')
    elif setup.is_sweep:
        sweep_chart(finished, setup.backends[:-1], setup.machine, out / "backends.svg")
        print(f"\nThe chart is in {out / 'backends.svg'}")
    else:
        chart(contested, NUMBA, setup.machine, out / "chart.svg")
        print(f"\nThe chart is in {out / 'chart.svg'}")


def save(setup: Setup, races: list[Race], out: Path) -> None:
    records = [
        {"task": task, "workload": workload.name, **timing._asdict()}
        | {"definition": dataclasses.asdict(workload)}
        for workload, task, timings in races
        for timing in timings
    ]
    for name, content in [("timings.json", records), ("setup.json", setup._asdict())]:
        (out / name).write_text(json.dumps(content, indent=1, default=str), encoding="utf-8")


def load(folder: Path) -> tuple[Setup, list[Race]]:
    setup = Setup(**json.loads((folder / "setup.json").read_text(encoding="utf-8")))
    timings: defaultdict[tuple[Workload, str], list[Timing]] = defaultdict(list)
    for record in json.loads((folder / "timings.json").read_text(encoding="utf-8")):
        fields = record["definition"]
        workload = Workload(**fields | {"layers": tuple(fields["layers"])})
        timings[workload, record["task"]].append(Timing(*map(record.get, Timing._fields)))
    return setup, [Race(workload, task, found) for (workload, task), found in timings.items()]


def median_race(repeats: Sequence[Race]) -> Race:
    """Each form's median time. A failure in any run is kept beside it."""
    samples: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
    failures = []
    for race in repeats:
        for timing in race.timings:
            if timing.seconds is None:
                failures.append(timing)
            else:
                samples[timing.library, timing.form].append(timing.seconds)
    medians = [Timing(*names, statistics.median(times)) for names, times in samples.items()]
    return repeats[0]._replace(timings=medians + failures)


def median_of_runs(folders: list[Path]) -> tuple[Setup, list[Race]]:
    setups, runs = zip(*map(load, folders), strict=True)
    kinds = {
        (setup.remarks, *((race.workload, race.task) for race in races))
        for setup, races in zip(setups, runs, strict=True)
    }
    if len(kinds) > 1:
        raise ValueError("the runs must have the same races, settings and versions")
    fastest = max(setups, key=lambda setup: setup.peak_flops or 0)
    remarks = f"{fastest.remarks} Each time is the median of {len(runs)} runs."
    medians = [median_race(repeats) for repeats in zip(*runs, strict=True)]
    return fastest._replace(remarks=remarks), medians
