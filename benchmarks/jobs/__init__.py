"""Jobs beyond the six workloads, each raced against its peers. Each module here has `JOBS`."""

from collections.abc import Callable
from typing import NamedTuple

from ..contenders import Forms


class PeerJob(NamedTuple):
    name: str
    description: str
    forms: Callable[[str], Forms]
    """From "fastbp" or one of `peers` to that library's ways of doing the job. It must pickle, as
    it runs in the library's own process. Every form's result is checked against fastbp's first."""
    peers: tuple[str, ...]
    tolerance: float = 2e-3
