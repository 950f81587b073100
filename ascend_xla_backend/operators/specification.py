"""What an operator must do, read from a request's table or a model's reply."""

import keyword
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Annotated, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import AfterValidator, Field, StrictBool, StrictInt, StrictStr

from ascend_xla_backend.chip import DEFAULT_CHIP
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json
from ascend_xla_backend.program.dtypes import NUMPY
from ling_common.schema import Number, Table, Violation, Whole, is_format, validate

FORMAT = 1
CaseName = Literal["random", "extremes", "ties", "tails"]
CASES: tuple[CaseName, ...] = get_args(CaseName)
MAX_INPUTS = 64
MAX_RANK = 8

Constant = StrictBool | StrictInt | Number | StrictStr | tuple[StrictInt | Number, ...]

_DTYPES = {short: dtype.name for short, dtype in NUMPY.items() if short != "u8"}
_DTYPES |= {name: name for name in (*_DTYPES.values(), "bool")}
_DTYPES |= {"fp32": "float32", "fp16": "float16"}


@dataclass(frozen=True)
class Input:
    """One argument of an operator, with the range that its values are drawn from."""

    shape: tuple[int, ...]
    dtype: str
    range: tuple[float, float]

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, jnp.dtype(self.dtype))


@dataclass(frozen=True)
class Specification:
    """A validated request.

    Its maths is a `function` by name, which is run, or a `formula`, which is only parsed.
    `constants` are keyword arguments. `words` are what a language model wrote the rest from.
    """

    inputs: dict[str, Input]
    name: str | None = None
    function: str | None = None
    formula: str | None = None
    words: str | None = None
    constants: dict[str, Constant] = field(default_factory=dict)
    chip: str = DEFAULT_CHIP
    tolerance: float | None = None
    target_us: float | None = None
    cases: tuple[str, ...] = CASES

    def as_data(self) -> dict[str, Json]:
        """Returns the table that `read_specification` reads back."""
        return {"format": FORMAT} | {k: v for k, v in asdict(self).items() if v is not None}


def _is_name(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z_]\w{0,63}", text, re.ASCII)) and not keyword.iskeyword(text)


def _checked_name(text: str) -> str:
    if not _is_name(text):
        raise ValueError("not a name")
    return text


def _checked_dtype(text: str) -> str:
    if text.lower() not in _DTYPES:
        raise ValueError("not a type")
    return _DTYPES[text.lower()]


_Positive = Annotated[Number, Field(gt=0)]


class _InputTable(Table):
    """The schema of one input in a request."""

    shape: list[Annotated[Whole, Field(ge=1)]] = Field(
        max_length=MAX_RANK, description=f"up to {MAX_RANK} sizes, such as [64, 128]"
    )
    dtype: Annotated[str, AfterValidator(_checked_dtype)] = Field(
        "float32", description=f"one of {', '.join(dict.fromkeys(_DTYPES.values()))}"
    )
    range: tuple[Number, Number] | None = Field(None, description="[low, high]")


class _RequestTable(Table):
    """The schema of a request."""

    inputs: dict[str, _InputTable] = Field(
        min_length=1,
        max_length=MAX_INPUTS,
        description=f"1 to {MAX_INPUTS} of them, such as "
        'x = {shape = [64, 128], dtype = "float32"}',
    )
    name: Annotated[str, AfterValidator(_checked_name)] | None = Field(
        None, description="a name such as my_norm"
    )
    function: str | None = Field(None, pattern=":", description="file.py:name or module:name")
    formula: str | None = Field(None, description="text")
    words: str | None = Field(None, description="text")
    constants: dict[str, Constant] = Field(
        {}, description="a table of numbers, text or lists of numbers"
    )
    chip: str = Field(DEFAULT_CHIP, description="text")
    tolerance: _Positive | None = Field(None, description="a number over 0")
    target_us: _Positive | None = Field(None, description="a number over 0")
    cases: tuple[CaseName, ...] = Field(
        CASES, min_length=1, description=f"a list from {', '.join(CASES)}"
    )


def read_specification(table: Mapping[str, Json]) -> Specification:
    """Validates a request's table, and fills in its defaults."""
    values: dict[str, Json] = {key: value for key, value in table.items() if value is not None}
    if not is_format(values.pop("format", FORMAT), FORMAT):
        raise AscendError(
            f"this version reads requests of format {FORMAT}.", fix="Upgrade ling-jax."
        )
    if "inputs" in values:
        values["inputs"] = _by_name(values["inputs"])
    request = validate(_RequestTable, values, _explain)
    if (request.function is None) == (request.formula is None):
        raise AscendError(
            "a request needs one of `function`, `formula` and `words`.",
            fix='Add a line such as function = "maths.py:softmax".',
        )
    inputs = {name: _input(name, entry) for name, entry in request.inputs.items()}
    cases = tuple(case for case in CASES if case in request.cases)
    rest = request.model_dump(exclude={"inputs", "cases"})
    return Specification(inputs, cases=cases, **rest)


def _by_name(inputs: Json) -> Json:
    """Turns inputs that are written as [[inputs]], each with a `name`, into one table."""
    if not isinstance(inputs, list) or not all(isinstance(entry, dict) for entry in inputs):
        return inputs
    names = [str(entry.get("name")) for entry in inputs]
    if len(set(names)) < len(names):
        raise _invalid("inputs", f"{names!r:.80}", "each input a name of its own")
    return {
        name: {key: value for key, value in entry.items() if key != "name"}
        for name, entry in zip(names, inputs, strict=True)
    }


def _input(name: str, entry: _InputTable) -> Input:
    """Checks what the schema cannot: an input's name, and that its type holds its range."""
    if not _is_name(name):
        raise _invalid("inputs", f"{name!r:.80}", "the names of the function's arguments")
    is_float = jnp.issubdtype(jnp.dtype(entry.dtype), jnp.floating)
    low, high = entry.range or ((-1.0, 1.0) if is_float else (0.0, 1.0))
    if entry.dtype == "bool":
        least = 0.0
        most = 1.0
    else:
        limits = jnp.finfo(entry.dtype) if is_float else np.iinfo(entry.dtype)
        least = float(limits.min)
        most = float(limits.max)
    is_exact = is_float or (low.is_integer() and high.is_integer())
    if not (least <= low <= high <= most and is_exact):
        wanted = f"[low, high], in order and within {entry.dtype}"
        raise _invalid(f"inputs.{name}.range", f"[{low:g}, {high:g}]", wanted)
    return Input(tuple(entry.shape), entry.dtype, (low, high))


def _explain(fault: Violation) -> AscendError:
    path = [str(step) for step in fault.location]
    if fault.kind != "unknown":
        return _invalid(".".join(path), fault.found, fault.wanted)
    owner = f"`{'.'.join(path[:-1])}`" if path[:-1] else "a request"
    return AscendError(f"{owner} has no key {fault.key!r}.", fix=fault.fix)


def _invalid(key: str, found: str, wanted: str) -> AscendError:
    return AscendError(f"`{key}` is {found}.", fix=f"Give {wanted}.")
