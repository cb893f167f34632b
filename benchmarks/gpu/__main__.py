"""Probe the card, time it against its ceilings, the CPU and the peers, and run the tests.

Each part has a process and a time limit of its own, and writes each result and each traceback as
it comes. The exit status is 0 only if nothing failed. This module imports no dependency, so that
it can report one that is missing.
"""

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from importlib.util import find_spec
from pathlib import Path
from typing import IO

from .records import OUT, REHEARSING, ResultRecord, folder, read_records

ROOT = Path(__file__).parents[2]

SHARES = {
    "probes": 75,
    "ceilings": 15,
    "auto": 60,
    "sweep": 55,
    "races": 150,
    "cpu": 50,
    "tests": 60,
}
"""Of the time that is left. What a part does not use goes to the later ones."""

NEEDS = {
    "probes": ["cupy", "triton", "torch"],
    "ceilings": ["cupy"],
    "auto": ["cupy", "triton"],
    "sweep": ["cupy", "triton"],
    "races": ["cupy", "triton", "torch", "jax"],
    "cpu": ["psutil", "torch", "jax"],
    "tests": [
        *("cupy", "triton", "hypothesis", "mpmath", "psutil", "pytest", "xdist"),
        *("babel", "dateutil", "narwhals", "sklearn"),
    ],
}
"""The modules that each part imports, besides fastbp's own dependencies."""

if sys.platform == "win32":  # Triton has no wheel there, so there is no kernel to sweep.
    del SHARES["sweep"]
    NEEDS = {part: [name for name in NEEDS[part] if name != "triton"] for part in SHARES}

MUST_FINISH = {"probes", "ceilings"}
"""The others do the most telling work first, and are expected to run out of time."""

GRACE_SECONDS = 5
"""For pytest to print its tracebacks once it has been interrupted."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--seconds", type=float, default=sum(SHARES.values()), help="for all parts")
    parser.add_argument("--rehearse", action="store_true", help="on an emulated card, in miniature")
    options = parser.parse_args()
    # On Windows a pipe has a code page, which lacks some characters of the tracebacks.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    _set_environment(options.out.resolve(), options.rehearse)
    deadline = time.monotonic() + options.seconds

    # With no peer, say, a part still has results. Without fastbp's own dependencies, none has.
    essential = _missing(_dependencies())
    if missing := essential + _missing([name for part in options.parts for name in NEEDS[part]]):
        print(f"missing packages: {', '.join(missing)}", flush=True)
        ResultRecord("packages", "missing", ", ".join(missing), failed=True).write()
    for place, part in enumerate([] if essential else options.parts):
        share = SHARES[part] / sum(SHARES[later] for later in options.parts[place:])
        _run(part, share * (deadline - time.monotonic()), options.rehearse)

    records = read_records()
    failures = [record for record in records if record.failed]
    rows = [record for record in records if not record.failed and record.summary] + failures
    lines = ["| part | what | result |", "| --- | --- | --- |"]
    lines += [f"| {r.part} | {r.name} | {'FAILED: ' * r.failed}{r.summary:.300} |" for r in rows]
    if options.rehearse:
        lines.append("\nThe card was emulated, so the times mean nothing.")
    lines.append(f"\n{len(failures)} failed. The tracebacks are in errors.txt and tests.txt.")
    (folder() / "table.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
    print(*lines, sep="\n")
    return 1 if failures else 0


def _dependencies() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [re.split(r"\W", requirement)[0] for requirement in project["dependencies"]]


def _missing(modules: list[str]) -> list[str]:
    return [name for name in dict.fromkeys(modules) if find_spec(name) is None]


def _set_environment(out: Path, rehearsing: bool) -> None:
    out.mkdir(parents=True, exist_ok=True)
    for name in ("results.jsonl", "errors.txt", "tests.txt"):
        (out / name).write_text("", encoding="utf-8")
    # What is on the path already may be how a machine with no network gets a dependency.
    given = [Path(p).resolve() for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]
    os.environ.update(
        {
            OUT: str(out),
            REHEARSING: "yes" * rehearsing,
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "kernels", *given])),
            "PYTHONUNBUFFERED": "1",
            "PYTHONIOENCODING": "utf-8",
            "PYTHONFAULTHANDLER": "1",
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
    )
    if rehearsing:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"


def _run(part: str, seconds: float, rehearsing: bool) -> None:
    command = [f"benchmarks.gpu.{part}"]
    if part == "tests":
        chosen = ["-m", "gpu", "-n", "auto", "--maxprocesses", "12"]
        if rehearsing:
            chosen = ["-m", "not gpu and not cuda_offline", "tests/cuda/test_host.py"]
        command = ["pytest", "-v", "--tb=short", "--continue-on-collection-errors", *chosen]
    log, start = folder() / ("tests.txt" if part == "tests" else "errors.txt"), time.monotonic()
    with log.open("a", encoding="utf-8") as output:
        status = _finish_within([sys.executable, "-m", *command], output, seconds)
    text = log.read_text(encoding="utf-8", errors="replace")
    if part == "tests":
        _record_tests(text)

    outcome = "ran out of time" if status is None else f"exit status {status}"
    if status:
        outcome += ", after " + text.strip().rpartition("\n")[2]
    has_results = any(record.part == part for record in read_records())
    failed = bool(status) or not has_results or (status is None and part in MUST_FINISH)
    summary = f"{outcome}, {time.monotonic() - start:.0f} s"
    ResultRecord(part, "the whole part", summary, failed).write()
    print(f"{part}: {summary}", flush=True)
    if any(record.failed and record.part == part for record in read_records()):
        print(text[-2000:], flush=True)


def _finish_within(command: list[str], output: IO[str], seconds: float) -> int | None:
    """The exit status, or None if the command had to be stopped. No child of it is left."""
    process = subprocess.Popen(command, cwd=ROOT, stdout=output, stderr=output, process_group=0)
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        if sys.platform != "win32":  # There, Ctrl-C would reach every process of the console.
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        return None
    finally:
        if sys.platform == "win32":
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
        else:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _record_tests(log: str) -> None:
    """From the line that pytest prints as each test ends, since it may not reach its summary."""
    lines = [line for line in log.splitlines() if "%]" in line]
    for line in lines:
        if re.search(r"\b(FAILED|ERROR)\b", line):
            ResultRecord(
                "tests", re.findall(r"tests/\S+", line)[0], "see tests.txt", failed=True
            ).write()
    if passed := sum("PASSED" in line for line in lines):
        ResultRecord("tests", "passed", str(passed)).write()


if __name__ == "__main__":
    sys.exit(main())
