"""Emits vector code as LLVM IR, and compiles it for a CPU."""

from .versions import refuse_old_llvmlite

refuse_old_llvmlite()
