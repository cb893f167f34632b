"""Reads the GPU's machine code, as NVIDIA's disassembler prints it."""

import re
import subprocess
import tempfile
from pathlib import Path

REGISTER = re.compile(r"\b(U?R)(\d+)")

WRITE_NOTHING = re.compile(r"U?ST|RED|BAR|BRA|BRX|RET|CALL|WARPSYNC|NANOSLEEP|CCTL")
"""Their first register is read. So is that of an instruction that only sets a predicate."""
SET_PREDICATES = re.compile(r"U?[DFHI]SETP|R2P|FCHK|U?PLOP3")

FILLS_PART = re.compile(r"LOP3\.LUT (R\d+), \1, 0x\w+, RZ|P2R|PRMT")
"""These set some bits of a register and keep the rest, which may be anything."""

WIDE_RESULTS = {
    r"\.128|^LDSM.*\.4$|^HMMA": 4,
    r"\.64|\.WIDE|^CS2R|^D(ADD|MUL|FMA)|^LDSM.*\.2$|^(U?I2F|F2F)\.F64|^F2I\.[SU]64": 2,
}
"""How many registers an instruction fills, if more than one."""


def disassemble(cubin):
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([knobs.nvidia.nvdisasm.path, "-c", path], text=True)


def cuda_version(cubin):
    """The major and minor version that made it. Older formats have them as the ELF's version."""
    if note := re.search(rb"release (\d+)\.(\d+)", cubin):
        return int(note[1]), int(note[2])
    version = int.from_bytes(cubin[20:24], "little")
    assert version >= 120
    return divmod(version, 10)


def unwritten_reads(listing):
    """The instructions that read a register which no earlier line writes, nor any subroutine."""
    kernel, *subroutines = re.split(r"^\$__internal.*:$", listing, flags=re.MULTILINE)
    written = {each for text in subroutines for _, _, results in _lines(text) for each in results}
    faults = []
    for line, reads, results in _lines(kernel):
        if not (written.issuperset(reads) or FILLS_PART.match(line)):
            faults.append(line)
        written.update(results)
    return faults


def _lines(listing):
    """Each instruction, with the registers that it reads and those that it writes."""
    for line in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?) ?;", listing):
        opcode, _, rest = line.partition(" ")
        operands = [part for part in rest.split(", ") if not re.fullmatch(r"!?U?P\w", part)]
        has_result = not (WRITE_NOTHING.match(opcode) or SET_PREDICATES.match(opcode))
        result = REGISTER.match(operands.pop(0)) if has_result and operands else None
        # With !UPT, a product ignores what its accumulators held.
        sources = operands[:-1] if opcode.startswith("HGMMA") and "!UPT" in rest else operands
        width = _result_width(opcode) if result else 0
        yield (
            line,
            _registers_read(sources),
            [(result[1], int(result[2]) + i) for i in range(width)],
        )


def _registers_read(sources):
    for place, source in enumerate(sources):
        for kind, number in REGISTER.findall(source):
            # Four registers describe A and B in shared memory. A may be in registers instead.
            offsets = range(2 * bool(place), 4) if source.startswith("gdesc") else [0]
            yield from ((kind, int(number) + i) for i in offsets)


def _result_width(opcode):
    if shape := re.match(r"HGMMA\.64x(\d+)x", opcode):
        return int(shape[1]) // 2
    return next((n for pattern, n in WIDE_RESULTS.items() if re.search(pattern, opcode)), 1)
