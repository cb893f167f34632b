"""Run the GPU tests, measure the card, sweep the kernel's tunings, and race the peers.

Each part has its own process and its own time limit, and writes each result as it comes.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SECONDS = {"tests": 150, "ceilings": 20, "sweep": 90, "races": 200}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=SECONDS, default=SECONDS)
    parser.add_argument(
        "--rehearse", action="store_true", help="on a simulated card: times mean nothing"
    )
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")]),
        "PYTHONUNBUFFERED": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    for part in options.parts:
        command = ["benchmarks.gpu.parts", part, *["rehearse"] * options.rehearse]
        if part == "tests":
            command = [
                "pytest",
                "-m",
                "gpu",
                "-v",
                "--tb=short",
                "-n",
                "auto",
                "--maxprocesses",
                "6",
            ]
        log = options.out / f"{part}.{'txt' if part == 'tests' else 'jsonl'}"
        with log.open("w") as results, log.with_suffix(".errors").open("w") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", *command],
                cwd=ROOT,
                env=environment,
                stdout=results,
                stderr=errors,
                start_new_session=True,
            )
            try:
                outcome = f"exit status {process.wait(SECONDS[part])}"
            except subprocess.TimeoutExpired:
                outcome = f"stopped after {SECONDS[part]} s"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        print(f"{part}: {outcome}, in {log}", flush=True)


if __name__ == "__main__":
    main()
