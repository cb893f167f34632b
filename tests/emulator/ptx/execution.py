"""Runs a kernel: which threads carry out which instruction next.

Threads that branch apart form groups. The group that is furthest behind goes first, and groups
merge when they reach the same instruction.
"""

import functools

import numpy as np

from ..errors import CudaError, Status
from . import arithmetic, bits, tensor_cores, transfers
from .parsing import TYPES

DECODERS = arithmetic.DECODERS | bits.DECODERS | transfers.DECODERS | tensor_cores.DECODERS
"""By an instruction's name. From an `Opcode`, each makes a function of threads and operands."""

JUMPS = {"bra", "ret", "exit"}
COLLECTIVE = {"bar", "barrier", "shfl", "ldmatrix", "stmatrix", "mma", "wgmma"}
"""At these, a group waits until no other can go on."""


def run(code, threads):
    ready, waiting = {0: np.ones(threads.count, bool)}, {}
    labelled = set(code.labels.values())
    while ready or waiting:
        groups = ready or waiting
        place = start = min(groups)
        group = groups.pop(place)
        is_whole, is_alone = bool(group.all()), not (ready or waiting)
        while True:
            statement = code.statements[place]
            name = statement.opcode.name
            if name in COLLECTIVE and not is_alone and (groups is ready or place != start):
                _merge(waiting, place, group)
                break
            active = group
            if statement.guard:
                active = group & threads.read(statement.guard, TYPES["pred"])
            if name in JUMPS:
                if name == "bra":
                    _jump(code, ready, code.labels[statement.operands[0]], active)
                if statement.guard:
                    _jump(code, ready, place + 1, group & ~active)
                break
            if not statement.guard or active.any():
                threads.active = None if is_whole and not statement.guard else active
                threads.others_are_alive = bool(statement.guard) or not is_alone
                _carry_out(code, statement, threads)
            place += 1
            if ready and place in labelled:
                _merge(ready, place, group)
                break
    threads.races.barrier()


def _jump(code, groups, place, group):
    """Threads that would only return are dropped now, so that the others need not spare them."""
    statement = code.statements[place]
    if group.any() and (statement.opcode.name != "ret" or statement.guard):
        _merge(groups, place, group)


def _merge(groups, place, group):
    groups[place] = groups[place] | group if place in groups else group


def _carry_out(code, statement, threads):
    try:
        _decoded(statement.opcode)(threads, *statement.operands)
    except CudaError as error:
        raise CudaError(error.status, f"{error}, in {code.name} at `{statement.text}`") from None
    except Exception as error:
        error.add_note(f"In {code.name} at `{statement.text}`")
        raise


@functools.cache
def _decoded(opcode):
    if opcode.name == "trap":
        raise CudaError(Status.LAUNCH_FAILED, "the kernel has trapped")
    if opcode.name not in DECODERS:
        raise NotImplementedError(f"the emulator lacks the instruction {opcode.name}")
    return DECODERS[opcode.name](opcode)
