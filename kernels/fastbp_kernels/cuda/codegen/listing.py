"""Traced formulas as source text. CUDA C and Triton differ only in a few spellings."""

from collections.abc import Iterable, Mapping

from ...formulas.tracing import Expression, Instruction

OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "greater": "{} > {}",
    "less_equal": "{} <= {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "word_add": "{} + {}",
    "word_multiply": "{} * {}",
    "word_xor": "{} ^ {}",
    "word_shift": "{} >> {}",
}


class Listing:
    """Assignments, one to a line. They hold only numbers and generated names."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._variables = 0

    def let(self, expression: str) -> str:
        self._variables += 1
        self.lines.append(self.assignment(f"v{self._variables}", expression))
        return f"v{self._variables}"

    def formula(
        self, expression: Expression, known: Mapping[int, str], wanted: Iterable[int]
    ) -> list[str]:
        """The variables that hold the `wanted` instructions, given those that hold the `known`."""

        def apply(instruction: Instruction, operands: list[str]) -> str:
            if instruction.op in OPERATORS:
                return self.let(OPERATORS[instruction.op].format(*operands))
            return self.let(self.expression(instruction, operands))

        values = dict(known)
        return [expression.evaluate(index, values, apply) for index in wanted]

    def assignment(self, name: str, expression: str) -> str:
        raise NotImplementedError

    def expression(self, instruction: Instruction, operands: list[str]) -> str:
        raise NotImplementedError
