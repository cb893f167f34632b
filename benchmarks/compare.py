"""Compare the CPU backends with the peers, and write a table, a chart and every timing."""

import argparse
import contextlib
import dataclasses
import json
import statistics
from importlib.metadata import version
from pathlib import Path

import cpuinfo

import fastbp

from . import peak, workloads
from .harness import Arena
from .report import Race, chart, markdown_header, markdown_row, milliseconds

PEERS = ("pytorch", "jax_jit", "onnx_runtime", "scikit_learn")
PACKAGES = ("numpy", "numba", "torch", "jax", "onnxruntime", "scikit-learn")
OURS = "fastbp numba"


def table_row(race: Race, flops_per_second: float) -> str:
    workload, peer = race.workload, race.fastest_peer()
    limit = flops_per_second / (2 if workload.dtype == "float64" else 1)
    return markdown_row(
        race.task,
        workload.describe() if workload.name.startswith("random") else workload.name,
        *(milliseconds(race.seconds(form)) for form in (OURS, "fastbp numpy", peer)),
        peer,
        f"{race.speed_up(OURS):.2f}×",
        f"{workload.flops(race.task) / race.seconds(OURS) / limit:.0%}",
    )


def main() -> None:
    standard = {workload.name: workload for workload in workloads.STANDARD + workloads.OPTIONS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results"))
    parser.add_argument("--tasks", nargs="+", choices=workloads.TASKS, default=workloads.TASKS)
    parser.add_argument("--workloads", nargs="+", choices=standard)
    parser.add_argument("--random", type=int, metavar="N", help="draw N networks instead")
    parser.add_argument("--seed", type=int, default=0, help="for --random")
    parser.add_argument("--rows", type=int, help="instead of each workload's own")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    options = parser.parse_args()
    chosen = [standard[name] for name in options.workloads or ()] or list(workloads.STANDARD)
    if options.random:
        chosen = workloads.drawn(options.random, options.seed)
    if options.rows:
        chosen = [dataclasses.replace(workload, rows=options.rows) for workload in chosen]

    limit, cpu = peak.flops_per_second(), fastbp.backends()["numba"]
    hardware = (
        f"{cpuinfo.get_cpu_info()['brand_raw']}, {cpu.device}, {cpu.threads} cores, "
        f"{cpu.simd_bits}-bit SIMD, float32 FMA peak {limit / 1e9:.0f} GFLOP/s"
    )
    options.out.mkdir(parents=True, exist_ok=True)
    lines: list[str] = []
    races: list[Race] = []

    def say(line: str) -> None:
        print(line, flush=True)
        lines.append(line)
        (options.out / "table.md").write_text("\n".join([*lines, ""]), encoding="utf-8")

    say(f"{hardware}. {', '.join(f'{name} {version(name)}' for name in PACKAGES)}.\n")
    times = ("numba, ms", "numpy, ms", "fastest peer, ms")
    say(markdown_header("task", "workload", *times, "which", "ratio", "of peak"))
    with contextlib.closing(Arena(["ours", *options.peers])) as arena:
        for task in options.tasks:
            for workload in chosen:
                races.append(Race(workload, task, arena.race(workload, task)))
                say(table_row(races[-1], limit))
    ratios = [race.speed_up(OURS) for race in races]
    say(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, lowest {min(ratios):.2f}×.")
    records = [
        {"task": race.task, "workload": race.workload.name, **timing._asdict()}
        for race in races
        for timing in race.timings
    ]
    for record in records:
        if record["failure"]:
            say("\n{form} failed at {task} on {workload}: {failure:.200}".format_map(record))
    (options.out / "timings.json").write_text(json.dumps(records, indent=1), encoding="utf-8")
    chart(races, OURS, hardware, options.out / "chart.svg")


if __name__ == "__main__":
    main()
