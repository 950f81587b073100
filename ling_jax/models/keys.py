"""Typed access to the keys of a config.json, with errors that name the key and the file."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar

from ling_jax.errors import LingError

Option = TypeVar("Option", bound=str | None)


@dataclass(frozen=True)
class ConfigKeys:
    """A JSON object from a config. A null counts as a missing key, and unknown keys are ignored.

    Attributes:
        origin: Where the object came from, for error messages.
    """

    values: Mapping[str, Any]
    origin: str

    def refuse(self, key: str, wanted: str) -> NoReturn:
        """Raises the error that says what a key holds, and what it must be instead."""
        found = json.dumps(self.values[key], default=str)[:80] if key in self.values else "missing"
        raise LingError(f"{self.origin}: `{key}` is {found}, but it must be {wanted}.")

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if self.has(key) else default

    def with_defaults(self, **defaults: object) -> "ConfigKeys":
        """Returns these keys with values for those that are missing."""
        missing = {key: value for key, value in defaults.items() if not self.has(key)}
        return replace(self, values={**self.values, **missing})

    def integer(
        self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1
    ) -> int:
        value = self.get(key, default)
        if not (is_whole(value) and least <= value <= most):
            self.refuse(key, f"a whole number from {least} to {most}")
        return int(value)

    def divisor(self, key: str, *, of: str) -> int:
        """Reads a whole number that must divide that of another key, which is its default."""
        whole = self.integer(of)
        if whole % self.integer(key, whole):
            self.refuse(key, f"a divisor of `{of}` ({whole})")
        return self.integer(key, whole)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not (is_number(value) and value > 0):
            self.refuse(key, "a positive number")
        return float(value)

    def positive_or_none(self, key: str) -> float | None:
        return self.positive(key) if self.get(key) else None

    def flag(self, key: str) -> bool:
        if self.get(key, False) not in (True, False):
            self.refuse(key, "true or false")
        return bool(self.get(key))

    def choice(self, key: str, *options: Option) -> Option:
        if key not in self.values or self.values[key] not in options:
            self.refuse(key, " or ".join(json.dumps(option) for option in options))
        return options[options.index(self.values[key])]

    def section(self, key: str) -> "ConfigKeys":
        """Returns the keys of an inner object. One that is missing has none."""
        if not isinstance(self.get(key, {}), dict):
            self.refuse(key, "an object")
        return ConfigKeys(self.get(key, {}), f"{self.origin}, in {key}")

    def numbers(
        self, key: str, count: int, default: tuple[float, ...], above: float = -math.inf
    ) -> tuple[float, ...]:
        """Reads a list of `count` numbers, or one number that stands for them all."""
        value = self.get(key, default)
        values = value if isinstance(value, list | tuple) else [value] * count
        if len(values) != count or not all(is_number(x) and x > above for x in values):
            bound = f" above {above:g}" if math.isfinite(above) else ""
            self.refuse(key, f"a list of {count} numbers{bound}")
        return tuple(map(float, values))

    def token_ids(self, key: str) -> tuple[int, ...]:
        """Reads null, one id or a list of ids."""
        value = self.get(key, [])
        ids = value if isinstance(value, list) else [value]
        if not all(is_whole(token) and token >= 0 for token in ids):
            self.refuse(key, "an id or a list of ids")
        return tuple(int(token) for token in ids)

    def require(self, fixed: Mapping[str, object], why: str) -> None:
        """Refuses any key of `fixed` that holds another value than it does there."""
        for key, value in fixed.items():
            if self.get(key, value) != value:
                self.refuse(key, f"{json.dumps(value)}, {why}")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e300


def is_whole(value: Any) -> bool:
    return is_number(value) and value == math.floor(value)
