"""Results as a table and as a chart."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .contenders import plain_numpy
from .contenders.ours import NUMPY
from .harness import Timing
from .operations import OPERATIONS
from .workloads import Workload

BLUE, ORANGE = "#2a6fb0", "#e08a1e"
LINE_STYLES = ((BLUE, "o"), ("#2e8b57", "s"), ("#8e4fa8", "^"), ("#555555", "D"))


class Race(NamedTuple):
    workload: Workload
    task: str
    timings: list[Timing]

    def seconds(self, form: str) -> float:
        return next((t.seconds for t in self.timings if t.form == form and t.seconds), float("nan"))

    def numpy_seconds(self) -> float:
        """Of the quicker of our backend and NumPy by hand."""
        forms = NUMPY, plain_numpy.NAME
        times = (t.seconds for t in self.timings if t.seconds and t.form.startswith(forms))
        return min(times, default=float("nan"))

    def fastest_peer(self) -> str:
        ours = "fastbp", plain_numpy.NAME
        peers = [t.form for t in self.timings if t.seconds and not t.form.startswith(ours)]
        return min(peers, key=self.seconds, default="none")

    def speed_up(self, form: str) -> float:
        return self.seconds(self.fastest_peer()) / self.seconds(form)


def markdown_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def markdown_header(*titles: str) -> str:
    return f"{markdown_row(*titles)}\n{markdown_row(*['---'] * len(titles))}"


def milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:.3g}" if seconds < 0.9 else f"{1e3 * seconds:,.0f}"


def chart(races: Sequence[Race], form: str, hardware: str, path: Path) -> None:
    """One panel for each task, of `form`'s speed over the fastest peer's."""
    from matplotlib.figure import Figure

    tasks = list(dict.fromkeys(race.task for race in races))
    height = 1.2 + 0.3 * len(races) / len(tasks)
    figure = Figure(figsize=(3.1 * len(tasks), height), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharex=True, sharey=True, squeeze=False)[0]
    for panel, task in zip(panels, tasks, strict=True):
        ratios = {race.workload.name: race.speed_up(form) for race in races if race.task == task}
        bars = panel.barh(list(ratios), list(ratios.values()), color=BLUE)
        panel.bar_label(bars, fmt="%.1f×", padding=3)
        panel.axvline(1, color=ORANGE)
        panel.set_title(task)
        panel.margins(x=0.18)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"Speed of {form} over the fastest peer (orange)\n{hardware}", fontsize=10)
    save_svg(figure, path)


def sweep_chart(races: Sequence[Race], backends: Sequence[str], hardware: str, path: Path) -> None:
    """Speed over NumPy against rows. Each network and backend has a row of panels."""
    from matplotlib.figure import Figure

    networks = {race.workload.name: race.workload for race in races}
    pairs = [(workload, backend) for workload in networks.values() for backend in backends]
    columns = sorted({race.task not in OPERATIONS for race in races})
    figure = Figure(figsize=(9.3, 0.6 + 3.2 * len(pairs)), layout="constrained")
    grid = figure.subplots(len(pairs), len(columns), sharex=True, sharey=True, squeeze=False)
    for panels, (workload, backend) in zip(grid, pairs, strict=True):
        own = [race for race in races if race.workload.name == workload.name]
        for panel, is_whole in zip(panels, columns, strict=True):
            draw_lines(panel, [r for r in own if (r.task not in OPERATIONS) == is_whole], backend)
            layers = "-".join(map(str, workload.layers if is_whole else workload.layers[:2]))
            subject = "the network" if is_whole else "single operations on the layer"
            panel.set_title(f"{backend}: {subject} {layers}", fontsize=11, pad=24)
    figure.supxlabel(f"Speed over NumPy at its best (orange)\n{hardware}", fontsize=10)
    save_svg(figure, path)


def draw_lines(panel: Any, races: Sequence[Race], backend: str) -> None:
    """A line for each task, on logarithmic axes."""
    from matplotlib import ticker

    tasks = dict.fromkeys(race.task for race in races)
    for task, (color, marker) in zip(tasks, LINE_STYLES, strict=False):
        line = [race for race in races if race.task == task]
        rows = [race.workload.rows for race in line]
        speeds = [race.numpy_seconds() / race.seconds(f"fastbp {backend}") for race in line]
        panel.loglog(rows, speeds, color=color, marker=marker, markersize=4, label=task)
    panel.axhline(1, color=ORANGE)
    panel.xaxis.set_major_locator(ticker.LogLocator(numticks=99))
    panel.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=99))
    panel.yaxis.set_major_formatter("{x:g}×")
    panel.minorticks_off()
    panel.set_xlabel("rows")
    panel.grid(axis="y", color="#e6e6e6")
    # The legend goes between the title and the panel, where no line can cross it.
    above = {"loc": "lower center", "bbox_to_anchor": (0.5, 0.98)}
    panel.legend(**above, ncols=len(tasks), columnspacing=1, frameon=False, fontsize=9)
    panel.spines[["top", "right"]].set_visible(False)


def save_svg(figure: Any, path: Path) -> None:
    """With text as text, and the same bytes for the same figure."""
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastbp"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
