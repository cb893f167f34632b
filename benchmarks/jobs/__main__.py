"""Race fastbp against the peers on blocks, derivatives, lookups and ensembles."""

import argparse
import contextlib
import importlib
import pkgutil
import sys

from .. import jobs
from ..environment import blas_note
from ..harness import Arena, flat
from ..report import markdown_header, markdown_row, milliseconds


def every_job() -> dict[str, jobs.PeerJob]:
    names = [module.name for module in pkgutil.iter_modules(jobs.__path__)]
    modules = [importlib.import_module(f".{n}", __package__) for n in names if n[0] != "_"]
    return {job.name: job for module in modules for job in module.JOBS}


def race(job: jobs.PeerJob, verbose: bool) -> bool:
    """Print the job's row. Returns whether every form worked."""
    expected = flat(next(iter(job.forms("fastbp").values()))())
    with contextlib.closing(Arena(["fastbp", *job.peers])) as arena:
        timings = arena.contest(job.forms, expected, job.tolerance)
    ours, theirs = (
        min(
            (t.seconds, t.form) for t in timings if t.seconds and (t.library == "fastbp") == is_ours
        )
        for is_ours in (True, False)
    )
    times = milliseconds(ours[0]), milliseconds(theirs[0])
    print(
        markdown_row(job.description, *times, theirs[1], f"{theirs[0] / ours[0]:.2f}×"), flush=True
    )
    for timing in timings:
        if timing.failure or verbose:
            outcome = timing.failure or f"{milliseconds(timing.seconds or 0)} ms"
            print(f"    {timing.form}: {outcome:.300}", file=sys.stderr)
    return not any(timing.failure for timing in timings)


def main() -> int:
    known, parser = every_job(), argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"any of {', '.join(known)}")
    parser.add_argument("--verbose", action="store_true", help="give every form's time")
    options = parser.parse_args()
    print(blas_note(), end="\n\n")
    print(markdown_header("job", "fastbp, ms", "fastest peer, ms", "which", "ratio"))
    return int(not all([race(known[name], options.verbose) for name in options.jobs or known]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
