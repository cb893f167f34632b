"""CUDA's errors. The runtime and the driver give these the same numbers."""

import enum


class Status(enum.IntEnum):
    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    INITIALIZATION_ERROR = 3
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    CAPTURE_UNSUPPORTED = 900
    UNKNOWN = 999
    INTERRUPTED = 1000
    """Only the emulator has this one."""


class CudaError(Exception):
    """What a CUDA call would return. The message says more than a card does."""

    def __init__(self, status, message):
        super().__init__(message)
        self.status = status
