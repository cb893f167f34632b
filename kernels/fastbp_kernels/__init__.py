"""What computes for fastbp. Nothing here is public, and nothing here imports `fastbp`."""

from . import forks  # noqa: F401  Its hooks must be in place before any late import.
