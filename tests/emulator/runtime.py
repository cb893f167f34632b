"""The functions of the CUDA runtime that CuPy calls for fastbp."""

import contextlib
import ctypes
import functools
import struct

import numpy as np
from cuda.bindings import cyruntime
from cuda.bindings.runtime import cudaDeviceAttr, cudaDeviceProp, cudaMemoryType

from .callbacks import INT, POINTER, SIZE, c_function, export, last_error, replaces, store
from .errors import CudaError, Status
from .machine import CARDS, MACHINE
from .memory import garbage, is_on_a_card

entry = functools.partial(replaces, cyruntime)
cleanup = functools.partial(entry, survives_faults=True)
"""For what destructors call. On a card they would fail too, and only add noise to a traceback."""

NON_BLOCKING = 1
"""A stream's flag."""


@functools.cache
def c_string(text):
    return ctypes.create_string_buffer(text.encode())


def error_name(status):
    return ctypes.addressof(c_string(Status(status).name))


def error_message(status):
    return ctypes.addressof(c_string(str(last_error())))


export(cyruntime, "cudaGetErrorName", c_function(error_name, [INT], POINTER))
export(cyruntime, "cudaGetErrorString", c_function(error_message, [INT], POINTER))
export(cyruntime, "cudaGetLastError", c_function(lambda: 0, []))


# Devices


@entry(POINTER)
def cudaGetDeviceCount(count):
    if MACHINE.capability is None:
        raise CudaError(Status.NO_DEVICE, "no emulated card is plugged in")
    store(count, CARDS, INT)


@cleanup(POINTER)
def cudaGetDevice(device):
    store(device, MACHINE.device, INT)


@cleanup(INT)
def cudaSetDevice(device):
    if not 0 <= device < CARDS:
        raise CudaError(Status.INVALID_DEVICE, f"there is no card {device}")
    MACHINE.thread.device = device


@entry(POINTER)
def cudaDriverGetVersion(version):
    store(version, MACHINE.cuda_version, INT)


@entry(POINTER)
def cudaRuntimeGetVersion(version):
    store(version, 12090, INT)


@entry(POINTER, INT)
def cudaDeviceGetAttribute(value, attribute):
    """CuPy asks this to compile its own kernels. Those of the oldest card run on every other."""
    known = {
        cudaDeviceAttr.cudaDevAttrComputeCapabilityMajor: 7,
        cudaDeviceAttr.cudaDevAttrComputeCapabilityMinor: 5,
        cudaDeviceAttr.cudaDevAttrMaxThreadsPerBlock: 1024,
        cudaDeviceAttr.cudaDevAttrMultiProcessorCount: MACHINE.processors,
        cudaDeviceAttr.cudaDevAttrWarpSize: 32,
    }
    store(value, known.get(attribute, 0), INT)


@entry(POINTER)
def cudaGetDeviceProperties(address):
    properties = cudaDeviceProp(_ptr=address)
    properties.name = b"Emulator".ljust(256, b"\0")
    properties.major, properties.minor = divmod(MACHINE.capability, 10)
    properties.multiProcessorCount = MACHINE.processors
    properties.sharedMemPerBlockOptin = MACHINE.shared_limit
    properties.totalGlobalMem = 8 << 30


@entry()
def cudaDeviceSynchronize():
    MACHINE.wait_for_all()


# Memory


@entry(POINTER, POINTER)
def cudaMemGetInfo(free, total):
    store(free, max(0, MACHINE.capacity - MACHINE.used_bytes))
    store(total, MACHINE.capacity)


@entry(POINTER, SIZE)
def cudaMalloc(address, size):
    if MACHINE.used_bytes + size > MACHINE.capacity:
        raise CudaError(Status.OUT_OF_MEMORY, f"there is no room for {size:,} bytes")
    store(address, MACHINE.memory.allocate(size, MACHINE.device))


def wait_before_freeing():
    """A fault in that work is left for the next call to report."""
    with contextlib.suppress(CudaError):
        if not MACHINE.fault:
            MACHINE.wait_for_all()


@cleanup(POINTER)
def cudaFree(address):
    if address:
        wait_before_freeing()
        MACHINE.memory.free(address)


@entry(POINTER, SIZE)
def cudaHostAlloc(address, size):
    buffer = garbage(size)
    MACHINE.pinned[buffer.ctypes.data] = buffer
    store(address, buffer.ctypes.data)


@cleanup(POINTER)
def cudaFreeHost(address):
    wait_before_freeing()
    del MACHINE.pinned[address]


def is_pinned(address):
    return any(0 <= address - start < len(buffer) for start, buffer in MACHINE.pinned.items())


@entry(POINTER, POINTER)
def cudaPointerGetAttributes(attributes, address):
    kind, device = cudaMemoryType.cudaMemoryTypeUnregistered, 0
    if is_on_a_card(address):
        kind, device = cudaMemoryType.cudaMemoryTypeDevice, MACHINE.memory.find(address).device
    elif is_pinned(address):
        kind = cudaMemoryType.cudaMemoryTypeHost
    packed = struct.pack("iiqq", kind, device, address, address)
    ctypes.memmove(attributes, packed, len(packed))


def bytes_at(address, size):
    if is_on_a_card(address):
        return MACHINE.memory.view(address, size)
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


@entry(POINTER, POINTER, SIZE, INT, POINTER)
def cudaMemcpyAsync(target, source, size, direction, handle):
    """Pinned memory is read or written when the copy runs, and other host memory in this call."""
    stream = MACHINE.stream(handle)
    is_pageable = {a: not (is_on_a_card(a) or is_pinned(a)) for a in (target, source)}
    if stream.captured is not None and not (is_on_a_card(target) and is_on_a_card(source)):
        raise CudaError(Status.CAPTURE_UNSUPPORTED, "a graph would keep an address on the host")
    if not is_on_a_card(source):
        MACHINE.calls["upload"] += 1
    staged = bytes_at(source, size).copy() if is_pageable[source] else None

    def copy():
        bytes_at(target, size)[:] = bytes_at(source, size) if staged is None else staged

    MACHINE.enqueue(stream, copy)
    if is_pageable[target]:
        MACHINE.wait(stream.end)


@entry(POINTER, POINTER, SIZE, INT)
def cudaMemcpy(target, source, size, direction):
    cudaMemcpyAsync(target, source, size, direction, 0)
    cudaStreamSynchronize(0)


@entry(POINTER, INT, SIZE, POINTER)
def cudaMemsetAsync(address, value, size, stream):
    MACHINE.enqueue(MACHINE.stream(stream), lambda: MACHINE.memory.view(address, size).fill(value))


# Streams and events


@entry(POINTER, INT)
def cudaStreamCreateWithPriority(stream, flags):
    store(stream, MACHINE.new_stream(is_blocking=not flags & NON_BLOCKING))


@cleanup(POINTER)
def cudaStreamDestroy(stream):
    MACHINE.release(stream)


@entry(POINTER)
def cudaStreamSynchronize(stream):
    MACHINE.wait(MACHINE.stream(stream).record())


@entry(POINTER)
def cudaStreamQuery(stream):
    if not MACHINE.stream(stream).record().has_happened:
        raise CudaError(Status.NOT_READY, "work is queued")


@entry(POINTER, POINTER)
def cudaStreamWaitEvent(stream, event):
    MACHINE.enqueue(MACHINE.stream(stream), lambda: None, after=MACHINE[event])


@entry(POINTER)
def cudaEventCreateWithFlags(event):
    """The handle stands for a list, which holds the latest event that was recorded, if any."""
    store(event, MACHINE.new_handle([]))


@cleanup(POINTER)
def cudaEventDestroy(event):
    MACHINE.release(event)


@entry(POINTER, POINTER)
def cudaEventRecord(event, stream):
    MACHINE[event][:] = [MACHINE.stream(stream).record()]


@entry(POINTER)
def cudaEventSynchronize(event):
    for recorded in MACHINE[event]:
        MACHINE.wait(recorded)


@entry(POINTER)
def cudaEventQuery(event):
    if not all(recorded.has_happened for recorded in MACHINE[event]):
        raise CudaError(Status.NOT_READY, "work is queued")


# Graphs, each of which is a list of work


@entry(POINTER)
def cudaStreamBeginCapture(stream):
    MACHINE.stream(stream).captured = []


@entry(POINTER, POINTER)
def cudaStreamIsCapturing(stream, answer):
    store(answer, MACHINE.stream(stream).captured is not None, INT)


@entry(POINTER, POINTER)
def cudaStreamEndCapture(handle, graph):
    stream = MACHINE.stream(handle)
    store(graph, MACHINE.new_handle(stream.captured))
    stream.captured = None


@entry(POINTER, POINTER)
def cudaGraphInstantiate(executable, graph):
    store(executable, MACHINE.new_handle(MACHINE[graph]))


@entry(POINTER, POINTER)
def cudaGraphLaunch(executable, stream):
    for work in MACHINE[executable]:
        MACHINE.enqueue(MACHINE.stream(stream), work)


@cleanup(POINTER)
def cudaGraphDestroy(graph):
    MACHINE.release(graph)


@cleanup(POINTER)
def cudaGraphExecDestroy(executable):
    MACHINE.release(executable)
