"""The functions of the CUDA driver that load and launch kernels."""

import ctypes
import functools
import math
from dataclasses import dataclass

from cuda.bindings import cydriver
from cuda.bindings.driver import CUfunction_attribute

from . import images
from .callbacks import INT, POINTER, SIZE, c_function, export, replaces, store
from .errors import CudaError, Status
from .machine import MACHINE
from .ptx import execution, parsing
from .ptx.threads import Threads
from .runtime import error_message, error_name, wait_before_freeing

entry = functools.partial(replaces, cydriver)

MOST_BLOCKS_IN_Y = 65535


def _through_a_pointer(text_of):
    return c_function(lambda status, text: store(text, text_of(status)) or 0, [INT, POINTER])


export(cydriver, "cuGetErrorName", _through_a_pointer(error_name))
export(cydriver, "cuGetErrorString", _through_a_pointer(error_message))


class LoadedModule:
    def __init__(self, ptx):
        self.ptx, self.device, self.is_loaded = ptx, MACHINE.device, True
        self.addresses = {}
        """Of its variables in global memory."""
        for name, content in parsing.global_variables(ptx).items():
            self.addresses[name] = MACHINE.memory.allocate(len(content), self.device)
            MACHINE.memory.view(self.addresses[name], len(content))[:] = content


@dataclass
class LoadedKernel:
    module: LoadedModule
    code: parsing.PtxKernel
    dynamic_limit: int = 48 << 10
    """Of the shared memory that a launch may ask for. More takes `cuFuncSetAttribute`."""


@entry(POINTER, POINTER)
def cuModuleLoadData(module, image):
    store(module, MACHINE.new_handle(LoadedModule(images.ptx_at(image))))


@entry(POINTER, survives_faults=True)
def cuModuleUnload(handle):
    wait_before_freeing()
    module = MACHINE.release(handle)
    module.is_loaded = False
    for address in module.addresses.values():
        MACHINE.memory.free(address)


@entry(POINTER, POINTER, ctypes.c_char_p)
def cuModuleGetFunction(function, handle, name):
    module = MACHINE[handle]
    code = parsing.kernel(module.ptx, name.decode())
    store(function, MACHINE.new_handle(LoadedKernel(module, code)))


@entry(POINTER, INT, INT)
def cuFuncSetAttribute(function, attribute, value):
    assert attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    if value > MACHINE.shared_limit:
        raise CudaError(Status.INVALID_VALUE, f"no block may have {value:,} bytes of shared memory")
    MACHINE[function].dynamic_limit = value


@entry(POINTER, POINTER, INT, SIZE)
def cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes):
    store(blocks, int(threads <= MACHINE.most_threads), INT)


@entry(POINTER, *[ctypes.c_uint] * 7, POINTER, POINTER)
def cuLaunchKernel(function, *launch):
    grid, block, (shared_bytes, stream, pointers) = launch[:3], launch[3:6], launch[6:]
    kernel = MACHINE[function]
    module, code, stream = kernel.module, kernel.code, MACHINE.stream(stream)
    _check_launch(kernel, grid, math.prod(block), shared_bytes)
    if not module.device == stream.device == MACHINE.device:
        raise CudaError(Status.INVALID_HANDLE, f"{code.name} or its stream is on another card")
    MACHINE.calls[f"kernel {code.name}"] += 1

    # The arguments are copied now, and whatever they point to is read when the kernel runs.
    arguments = bytearray(code.sizes["param"])
    addresses = (POINTER * len(code.parameters)).from_address(pointers)
    for address, (offset, size) in zip(addresses, code.parameters, strict=True):
        arguments[offset : offset + size] = ctypes.string_at(address, size)

    def run():
        if not module.is_loaded:
            raise CudaError(Status.LAUNCH_FAILED, f"the module of {code.name} has been unloaded")
        execution.run(code, Threads(kernel, grid, block, shared_bytes, arguments, MACHINE.memory))

    MACHINE.enqueue(stream, run)


def _check_launch(kernel, grid, threads, shared_bytes):
    if shared_bytes > kernel.dynamic_limit:
        raise CudaError(Status.INVALID_VALUE, f"{shared_bytes:,} shared bytes were not asked for")
    if kernel.code.threads not in (None, threads) or not 0 < threads <= MACHINE.most_threads:
        raise CudaError(Status.INVALID_VALUE, f"the kernel cannot have {threads} threads")
    if 0 in grid or max(grid[1:]) > MOST_BLOCKS_IN_Y:
        raise CudaError(Status.INVALID_VALUE, f"there can be no grid of {grid}")
