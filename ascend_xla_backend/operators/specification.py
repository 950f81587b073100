"""What an operator must do, read from a request's table or a model's reply."""

import difflib
import keyword
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ascend_xla_backend.chip import DEFAULT_CHIP
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.program.dtypes import NUMPY

FORMAT = 1
CASES = ("random", "extremes", "ties", "tails")
MAX_INPUTS = 64
MAX_RANK = 8

_DTYPES = {short: dtype.name for short, dtype in NUMPY.items() if short != "u8"}
_DTYPES |= {name: name for name in (*_DTYPES.values(), "bool")}
_DTYPES |= {"fp32": "float32", "fp16": "float16"}


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str
    range: tuple[float, float]

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))


@dataclass(frozen=True)
class Specification:
    """The maths is a `function` by name, which is run, or a `formula`, which is only parsed.

    `constants` are keyword arguments. `words` are what a language model wrote the rest from.
    """

    inputs: dict[str, Input]
    name: str | None = None
    function: str | None = None
    formula: str | None = None
    words: str | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    chip: str = DEFAULT_CHIP
    tolerance: float | None = None
    target_us: float | None = None
    cases: tuple[str, ...] = CASES

    def as_data(self) -> dict[str, Any]:
        return {"format": FORMAT} | {k: v for k, v in asdict(self).items() if v is not None}


def read_specification(table: Mapping[str, Any]) -> Specification:
    values = {key: value for key, value in table.items() if value is not None}
    if values.pop("format", FORMAT) != FORMAT:
        raise AscendError(f"this version reads requests of format {FORMAT}. Upgrade ling-jax.")
    _require_known(values, Specification.__annotations__, "a request")
    for key in ("name", "function", "formula", "words", "chip"):
        _require(isinstance(values.get(key, ""), str), key, values.get(key), "text")
    named = values.get("function", ":")
    _require(":" in named, "function", named, "file.py:name or module:name")
    if ("function" in values) == ("formula" in values):
        raise AscendError(
            "a request needs one of `function`, `formula` and `words`. Add a line such as "
            'function = "maths.py:softmax".'
        )
    _require(
        _is_name(values.get("name", "a")), "name", values.get("name"), "a name such as my_norm"
    )
    for key in ("tolerance", "target_us"):
        if key in values:
            _require(
                _is_number(values[key]) and values[key] > 0, key, values[key], "a number over 0"
            )
            values[key] = float(values[key])
    constants, cases = values.get("constants", {}), values.get("cases", list(CASES))
    is_table = isinstance(constants, dict) and all(map(_is_constant, constants.values()))
    _require(is_table, "constants", constants, "a table of numbers, text or lists of numbers")
    is_list = isinstance(cases, list | tuple) and cases and all(x in CASES for x in cases)
    _require(is_list, "cases", cases, f"a list from {', '.join(CASES)}")
    values["constants"] = {k: tuple(v) if isinstance(v, list) else v for k, v in constants.items()}
    values["cases"] = tuple(x for x in CASES if x in cases)
    values["inputs"] = _inputs(values.get("inputs"))
    return Specification(**values)


def _inputs(table: Any) -> dict[str, Input]:
    if isinstance(table, list) and all(isinstance(x, dict) for x in table):  # as [[inputs]]
        names = [str(x.get("name")) for x in table]
        _require(len(set(names)) == len(names), "inputs", names, "each input a name of its own")
        table = {str(x.get("name")): {k: v for k, v in x.items() if k != "name"} for x in table}
    wanted = f'1 to {MAX_INPUTS} of them, such as x = {{shape = [64, 128], dtype = "float32"}}'
    _require(isinstance(table, dict) and 0 < len(table) <= MAX_INPUTS, "inputs", table, wanted)
    return {name: _input(name, entry) for name, entry in table.items()}


def _input(name: str, entry: Any) -> Input:
    _require(_is_name(name), "inputs", name, "the names of the function's arguments")
    where = f"inputs.{name}"
    _require(isinstance(entry, dict), where, entry, "a table with shape, dtype and range")
    _require_known(entry, Input.__annotations__, f"`{where}`")
    shape, dtype = entry.get("shape"), _DTYPES.get(str(entry.get("dtype", "float32")).lower())
    is_shape = isinstance(shape, list | tuple) and len(shape) <= MAX_RANK
    is_shape = is_shape and all(_is_number(n) and n >= 1 and n % 1 == 0 for n in shape)
    _require(is_shape, f"{where}.shape", shape, f"up to {MAX_RANK} sizes, such as [64, 128]")
    known = ", ".join(dict.fromkeys(_DTYPES.values()))
    _require(dtype, f"{where}.dtype", entry.get("dtype"), f"one of {known}")
    assert dtype

    is_float = jnp.issubdtype(jnp.dtype(dtype), jnp.floating)
    limits: Any = jnp.finfo(dtype) if is_float else np.iinfo("u1" if dtype == "bool" else dtype)
    least, most = float(limits.min), 1.0 if dtype == "bool" else float(limits.max)
    span = entry.get("range", (-1, 1) if is_float else (0, 1))
    is_pair = isinstance(span, list | tuple) and len(span) == 2 and all(map(_is_number, span))
    fits = is_pair and least <= span[0] <= span[1] <= most
    fits = fits and (is_float or all(x % 1 == 0 for x in span))
    _require(fits, f"{where}.range", span, f"[low, high], in order and within {dtype}")
    return Input(tuple(map(int, shape)), dtype, (float(span[0]), float(span[1])))


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w{0,63}", text, re.ASCII)) and not keyword.iskeyword(text)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300 and not math.isnan(value)


def _is_constant(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_number, value))
    return isinstance(value, str | bool) or _is_number(value)


def _require(holds: Any, key: str, value: Any, wanted: str) -> None:
    if not holds:
        found = "missing" if value is None else repr(value)[:80]
        raise AscendError(f"`{key}` is {found}. Give {wanted}.")


def _require_known(table: Mapping[str, Any], known: Collection[str], owner: str) -> None:
    for key in table:
        if key not in known:
            close = difflib.get_close_matches(key.lower()[:40], known, 1)
            fix = f"Write `{close[0]}`." if close else f"Use {', '.join(known)}."
            raise AscendError(f"{owner} has no key {key[:40]!r}. {fix}")
