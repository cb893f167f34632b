"""From the text of a PTX module to its kernels' instructions and variables."""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
TYPES = {
    f"{letter}{bits}": np.dtype(f"{kind}{bits // 8}")
    for letter, kind in _KINDS.items()
    for bits in (8, 16, 32, 64)
    if (letter, bits) != ("f", 8)
} | {"pred": np.dtype(bool)}
TYPES |= {"bf16": TYPES["b16"], "bf16x2": TYPES["b32"], "tf32": TYPES["b32"], "f32x2": TYPES["b64"]}

DEBUG_LINES = re.compile(r"//.*|^[ \t]*\.(?:loc|file)\s.*", re.MULTILINE)
LABEL_OR_BRACE = re.compile(r"\s*(?:[{}]|([$\w]+):(?!:))")
STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
VARIABLE = r"\.(?P<type>[busf]\d+)\b[^;=]*?(?P<name>[$\w]+)(?:\[(?P<count>\d*)\])?"


class Opcode(NamedTuple):
    """`ld.global.f32` has the name "ld", two modifiers, and among those one type."""

    name: str
    modifiers: tuple[str, ...]

    @property
    def types(self):
        return [modifier for modifier in self.modifiers if modifier in TYPES]

    @property
    def dtype(self):
        return TYPES[self.types[-1]]

    def choice(self, options, default=None):
        """The modifier that is among the options."""
        return next((modifier for modifier in self.modifiers if modifier in options), default)


class Address(NamedTuple):
    base: str
    offset: int


class Statement(NamedTuple):
    opcode: Opcode
    operands: tuple
    """Each is a register's name, a literal, an `Address`, or a list of the first two."""
    guard: str | None
    """The predicate of the threads that carry it out."""
    text: str


@dataclass
class PtxKernel:
    name: str
    threads: int | None
    """In a block, if the kernel insists."""
    statements: list[Statement] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    parameters: list[tuple[int, int]] = field(default_factory=list)
    """The offset and the size of each."""
    offsets: dict[str, int] = field(default_factory=dict)
    """Of each variable, within its state space."""
    sizes: dict[str, int] = field(default_factory=lambda: {"param": 0, "shared": 0, "local": 0})

    def declare(self, space, declaration):
        """Make room for a variable. Returns its offset and its size."""
        variable = re.search(VARIABLE + r"\s*$", declaration)
        count = 1 if variable["count"] is None else int(variable["count"] or 0)
        size = TYPES[variable["type"]].itemsize * count
        offset = self.offsets[variable["name"]] = -(-self.sizes[space] // 16) * 16
        self.sizes[space] = offset + size
        return offset, size


def literal(text, dtype):
    """A number in PTX's spelling, as an array of one element."""
    if text[:2].lower() in ("0f", "0d"):
        size = 4 if text[1] in "fF" else 8
        value = np.array([int(text[2:], 16)], f"u{size}").view(f"f{size}")
        return value.view(dtype) if dtype.itemsize == size else value.astype(dtype)
    return np.array([int(text.rstrip("U"), 0) % 2**64], np.uint64).astype(dtype)


def global_variables(ptx):
    """The bytes that each starts with."""
    pattern = rf"^(?:\.visible )?\.(?:global|const) [^;=]*?{VARIABLE}(?: = (?P<values>[^;]*))?;"
    variables = {}
    for variable in re.finditer(pattern, ptx, re.MULTILINE):
        content = np.zeros(int(variable["count"] or 1), TYPES[variable["type"]])
        for i, value in enumerate(re.findall(r"[-\w]+", variable["values"] or "")):
            content[i] = literal(value, content.dtype)[0]
        variables[variable["name"]] = content.view(np.uint8)
    return variables


@functools.lru_cache(maxsize=256)
def kernel(ptx, name):
    ptx = DEBUG_LINES.sub("", ptx)
    head = re.search(rf"\.entry {re.escape(name)}\s*\((.*?)\)(.*?)\{{", ptx, re.DOTALL)
    threads = re.search(r"\.reqntid (\d+)", head[2])
    code = PtxKernel(name, threads and int(threads[1]))
    code.parameters = [code.declare("param", each) for each in head[1].split(",") if each.strip()]

    for text in _up_to_closing_brace(ptx[head.end() :]).split(";"):
        while prefix := LABEL_OR_BRACE.match(text):
            if prefix[1]:
                code.labels[prefix[1]] = len(code.statements)
            text = text[prefix.end() :]
        text = text.strip()
        if text.startswith((".shared", ".local")):
            code.declare(text.split()[0][1:], text)
        elif text and not text.startswith("."):
            code.statements.append(_statement(text))
    code.statements.append(_statement("ret"))

    # The shared memory that a launch asks for is declared with no size, and comes last.
    shared = re.findall(r"^(?:\.extern )?\.shared[^;]*", ptx[: head.start()], re.MULTILINE)
    for declaration in sorted(shared, key=lambda text: text.startswith(".extern")):
        code.declare("shared", declaration)
    return code


def _up_to_closing_brace(text):
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    raise ValueError("the kernel has no end")


def _statement(text):
    guard, opcode, operands = STATEMENT.match(text).groups()
    name, *modifiers = opcode.split(".")
    operands = tuple(map(_operand, OPERAND.findall(operands)))
    return Statement(Opcode(name, tuple(modifiers)), operands, guard, text)


def _operand(text):
    if text[0] == "{":
        return text[1:-1].replace(",", " ").split()
    if text[0] == "[":
        base, _, offset = text[1:-1].partition("+")
        return Address(base.strip(), int(offset.strip() or "0", 0))
    return text
