"""Results, which every process appends to one file as they come."""

import json
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

OUT, REHEARSING = "FASTBP_GPU_OUT", "FASTBP_GPU_REHEARSING"
"""The environment variables by which the parts learn the command's options."""


class ResultRecord(NamedTuple):
    part: str
    name: str
    summary: str
    """For the table. If it is empty, the record is only in the file."""
    failed: bool = False
    details: Any = None

    def write(self) -> None:
        with (folder() / "results.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(self._asdict()) + "\n")


def folder() -> Path:
    return Path(os.environ[OUT])


def is_rehearsal() -> bool:
    return bool(os.environ.get(REHEARSING))


def read_records() -> list[ResultRecord]:
    lines = (folder() / "results.jsonl").read_text(encoding="utf-8").splitlines()
    return [ResultRecord(**json.loads(line)) for line in lines]


def attempt(part: str, name: str, measure: Callable[[], tuple[str, Any]]) -> ResultRecord:
    """Record the summary and the details that `measure` gives, or at once its traceback."""
    try:
        summary, details = measure()
        record = ResultRecord(part, name, summary, details=details)
    except Exception as error:
        print(f"\n{part}, {name}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)
        record = ResultRecord(part, name, repr(error), failed=True)
    record.write()
    return record
