"""Values on a core's scalar unit.

Integers are kept as affine expressions, so that a pass can tell when two addresses differ
by a constant. Anything else is computed into a new variable by a `Let`.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class AffineExpr:
    """An affine expression, constant + coefficient * variable + ..., with at least one variable."""

    terms: tuple[tuple[str, int], ...]
    constant: int = 0

    def __add__(self, other: "Index") -> "Index":
        if isinstance(other, int):
            return AffineExpr(self.terms, self.constant + other)
        merged = dict(self.terms)
        for name, coefficient in other.terms:
            merged[name] = merged.get(name, 0) + coefficient
        terms = tuple(sorted(term for term in merged.items() if term[1]))
        constant = self.constant + other.constant
        return AffineExpr(terms, constant) if terms else constant

    def __mul__(self, factor: int) -> "Index":
        terms = tuple((name, coefficient * factor) for name, coefficient in self.terms)
        return AffineExpr(terms, self.constant * factor) if factor else 0

    def __sub__(self, other: "Index") -> "Index":
        return self + other * -1

    def __rsub__(self, other: int) -> "Index":
        return self * -1 + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __str__(self) -> str:
        parts = [name if factor == 1 else f"{factor}*{name}" for name, factor in self.terms]
        parts += [str(self.constant)] if self.constant else []
        return "+".join(parts).replace("+-", "-")


@dataclass(frozen=True)
class FloatVariable:
    """A float32 variable."""

    name: str

    def __str__(self) -> str:
        return self.name


Index = int | AffineExpr
Scalar = int | float | AffineExpr | FloatVariable
Variable = AffineExpr | FloatVariable  # an integer variable is an expression of one term


def variable(name: str) -> AffineExpr:
    """Returns the integer variable called `name`."""
    return AffineExpr(((name, 1),))


def name_of(target: Variable) -> str:
    """Returns a variable's name."""
    return target.name if isinstance(target, FloatVariable) else target.terms[0][0]


def names_in(value: object) -> list[str]:
    """Returns the variables in a scalar. Anything else has none."""
    if isinstance(value, AffineExpr):
        return [name for name, _ in value.terms]
    return [value.name] if isinstance(value, FloatVariable) else []


def substitute(index: Index, replacements: Mapping[str, Scalar]) -> Index:
    """An integer expression with some of its variables replaced."""
    if isinstance(index, int):
        return index
    total: Index = index.constant
    for name, factor in index.terms:
        value = replacements[name] if name in replacements else variable(name)
        total += as_index(value) * factor
    return total


def substitute_scalar(value: Scalar, replacements: Mapping[str, Scalar]) -> Scalar:
    """A scalar of either type with some of its variables replaced."""
    if isinstance(value, FloatVariable):
        return replacements.get(value.name, value)
    return substitute(value, replacements) if isinstance(value, AffineExpr) else value


def as_index(value: Scalar) -> Index:
    """Narrows the type of a scalar that is known to be an integer."""
    assert isinstance(value, Index), f"{value} is not an integer"
    return value


def wrap_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def _divide(a: int, b: int) -> int:
    """Rounds towards zero, as C does. Division by zero gives XLA's -1."""
    return -1 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


# What a `Let` can compute from int32 operands. Truth is 1 and falsehood 0.
INTEGER_OPERATIONS: dict[str, Callable[..., int]] = {
    "copy": lambda a: a,
    "mul": operator.mul,
    "div": _divide,
    "rem": lambda a, b: a - b * _divide(a, b),
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": lambda a, b: a << b if 0 <= b < 32 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 32 else 31),
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "select": lambda condition, a, b: a if condition else b,
}
# Each operation's result and operands: i for an integer, f for a float32.
SIGNATURES = {
    **dict.fromkeys(INTEGER_OPERATIONS, "i:ii"),
    **dict.fromkeys(("fadd", "fsub", "fmul", "fdiv", "fmin", "fmax"), "f:ff"),
    **dict.fromkeys(("feq", "fne", "flt", "fle"), "i:ff"),
    "copy": "i:i",
    "select": "i:iii",
    "fcopy": "f:f",
    "fselect": "f:iff",
    "float": "f:i",
    "int": "i:f",
}
