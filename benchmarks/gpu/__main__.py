"""Probe the card, measure its ceilings, sweep the kernels' tunings, race the peers, and run tests.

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
from pathlib import Path
from typing import IO

from .records import OUT, REHEARSING, ResultRecord, folder, read_records

ROOT = Path(__file__).parents[2]

SHARES = {"probes": 75, "ceilings": 15, "sweep": 55, "races": 195, "cpu": 65, "tests": 60}
"""Of the time that is left. What a part does not use goes to the later ones."""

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
    _set_environment(options.out.resolve(), options.rehearse)
    deadline = time.monotonic() + options.seconds

    for place, part in enumerate(options.parts):
        share = SHARES[part] / sum(SHARES[later] for later in options.parts[place:])
        _run(part, share * (deadline - time.monotonic()), options.rehearse)

    records = read_records()
    failures = [record for record in records if record.failed]
    rows = [record for record in records if not record.failed and record.summary] + failures
    lines = ["| part | what | result |", "| --- | --- | --- |"]
    lines += [f"| {r.part} | {r.name} | {'FAILED: ' * r.failed}{r.summary:.200} |" for r in rows]
    if options.rehearse:
        lines.append("\nThe card was emulated, so the times mean nothing.")
    lines.append(f"\n{len(failures)} failed. The tracebacks are in errors.txt and tests.txt.")
    (folder() / "table.md").write_text("\n".join([*lines, ""]), encoding="utf-8")
    print(*lines, sep="\n")
    return 1 if failures else 0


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
        command = ["pytest", "-v", "--tb=short", *chosen]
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
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return None
    finally:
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
