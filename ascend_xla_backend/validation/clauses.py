"""Reads the words in a row: its device, shape, types and schedule."""

import re
import unicodedata
from dataclasses import dataclass

from ascend_xla_backend.chip import DEFAULT_CHIP, Chip, shipped_chip, shipped_names
from ascend_xla_backend.errors import AscendError

MAX_CHARACTERS = 1000
_DTYPES = {
    **dict.fromkeys(("fp16", "f16", "float16", "half"), "f16"),
    **dict.fromkeys(("bf16", "bfloat16"), "bf16"),
    **dict.fromkeys(("fp32", "f32", "float32", "float"), "f32"),
    **{"int8": "i8", "int32": "i32"},
}
_WORDS = "one two three four five six seven eight nine ten eleven twelve"
_NUMBERS = {word: str(n) for n, word in enumerate(_WORDS.split(), 1)} | {"sixteen": "16"}


def _normal(text: str) -> str:
    if len(text) > MAX_CHARACTERS:
        raise AscendError(f"a cell is over the limit of {MAX_CHARACTERS} characters.")
    text = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    text = re.sub(r"\w+", lambda word: _NUMBERS.get(word[0], word[0]), text)
    text = re.sub(r"(?<=\d) ?[x*\N{MULTIPLICATION SIGN}] ?(?=\d)", "x", text)
    return re.sub(r" ?= ?", "=", text)


class Clauses:
    """Text whose clauses are taken one by one, in any order. None may be left unread."""

    def __init__(self, text: str) -> None:
        self._text = _normal(text)

    def take(self, pattern: str) -> tuple[str, ...] | None:
        """Removes a clause, and returns it followed by its groups.

        In a pattern, # is a number and ~ is a space or a hyphen.
        """
        pattern = pattern.replace("#", r"([1-9]\d{0,8})").replace("~", "[ -]?")
        match = re.search(rf"(?<![\w.])(?:{pattern})(?![\w]|\.\d)", self._text)
        if not match:
            return None
        self._text = f"{self._text[: match.start()]};{self._text[match.end() :]}"
        return match[0], *(group for group in match.groups() if group is not None)

    def skip(self, pattern: str) -> None:
        """Drops clauses that only describe what the kernel does anyway."""
        while self.take(pattern):
            pass

    def numbers(self, name: str, pattern: str, *default: int) -> tuple[int, ...]:
        found = self.take(pattern)
        if not found and not default:
            raise AscendError(f"the row does not give {name}.")
        return tuple(map(int, found[1:])) if found else default

    def number(self, name: str, pattern: str, *default: int) -> int:
        return self.numbers(name, pattern, *default)[0]

    def pair(self, name: str, pattern: str, *default: int) -> tuple[int, int]:
        first, second = self.numbers(name, pattern, *default)
        return first, second

    def size(self, name: str, *default: int) -> int:
        """Takes a size that is written as `M=1536`."""
        return self.number(name, f"{name.lower()}=#", *default)

    def finish(self) -> None:
        left = (clause.strip(" ,().") for clause in self._text.split(";"))
        if clause := next(filter(None, left), None):
            raise AscendError(f"the clause {clause!r} is not understood.")


@dataclass(frozen=True)
class Dtypes:
    """The types of a measured kernel's operands, result and recurrent state."""

    operands: str
    result: str
    state: str


def dtypes_of(text: str) -> Dtypes:
    """Reads a row's types. One alone in a clause goes by its label, or else by its place."""
    named: dict[str, list[str]] = {}
    for clause in re.split("[;,]", _normal(text)):
        names = re.findall(r"\b(?:b?f|fp|b?float|u?int)\d+\w*|\bhalf\b|\bfloat\b", clause)
        label = re.search(r"\b(?:state|gate|out)", clause) if len(names) == 1 else None
        named.setdefault(label[0] if label else "", []).extend(names)
    every = [name for names in named.values() for name in names]
    if not every or not set(every) <= set(_DTYPES):
        raise AscendError(f"the types in {text!r} are not known.")
    plain = named.get("") or every
    chosen = plain[0], named.get("out", plain)[-1], named.get("state", ["f32"])[0]
    return Dtypes(*(_DTYPES[name] for name in chosen))


def chip_of(device: str) -> Chip:
    """Returns the chip that a row names, or else the default or the first that fits its words."""
    text = _normal(device)
    if named := re.search(r"910(?:b\d[\w-]*|_\d{4})", text):
        return shipped_chip(named[0])
    a2, a3 = (bool(re.search(x, text)) for x in (r"\ba2\b|910b", r"\ba3\b|910c"))
    cubes, vectors, clock = (
        int(match[1]) if (match := re.search(rf"\b(\d+)[ -]?{unit}", text)) else None
        for unit in ("(?:cube|core)", "vector", "mhz")
    )
    for chip in map(shipped_chip, (DEFAULT_CHIP, *shipped_names())):
        facts = ((cubes, chip.groups), (vectors, 2 * chip.groups), (clock, chip.clock_mhz))
        if (a3 if "_" in chip.name else a2) and all(said in (None, fact) for said, fact in facts):
            return chip
    raise AscendError(f"no chip fits {device!r}.")
