"""The PTX behind each image that the driver is given. No machine code is ever run."""

import ctypes
import struct
import tempfile

from fastbp_kernels.cuda.codegen import compiler

from .errors import CudaError, Status
from .machine import MACHINE

ELF_HEADER_BYTES, SECTION_TABLE_FIELD = 64, 40

_origins = {}
"""The kernel and the target of each cubin that fastbp has built, by the cubin's sections."""


def ptx_at(address):
    """CuPy hands over PTX, and fastbp a cubin."""
    if ctypes.string_at(address, 4) != b"\x7fELF":
        return ctypes.string_at(address).decode()
    size = _end_of_sections(ctypes.string_at(address, ELF_HEADER_BYTES))
    kernel, target = _origins[ctypes.string_at(address, size)]
    if target.capability != MACHINE.capability:
        raise CudaError(Status.NO_BINARY_FOR_GPU, f"the cubin is for sm_{target.capability}")
    return compiler.translate(kernel, target.capability).asm["ptx"]


def _end_of_sections(cubin):
    return struct.unpack_from("q", cubin, SECTION_TABLE_FIELD)[0]


def watch_fastbps_compiler():
    build = compiler.build

    def build_and_remember(kernel, target):
        binary = build(kernel, target)
        _origins[binary.cubin[: _end_of_sections(binary.cubin)]] = kernel, target
        return binary

    compiler.build = build_and_remember


def precompile_cupys_headers():
    """Most of NVRTC's time for a kernel goes on them. CuPy's own switch would litter the folder."""
    from cupy.cuda.compiler import _NVRTCProgram

    compile_program, folder = _NVRTCProgram.compile, tempfile.TemporaryDirectory()

    def compile_quickly(program, options=(), log_stream=None):
        return compile_program(program, (*options, "--pch", f"--pch-dir={folder.name}"), log_stream)

    _NVRTCProgram.compile = compile_quickly
