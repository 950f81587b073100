"""Reads a command line as `vllm serve` does, and rewrites it as one that Typer can parse."""

import json
import re
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from typer.core import TyperCommand, TyperOption

from ling_jax.cli.display import note
from ling_jax.cli.vllm_flags import VLLM_FLAGS, Flag
from ling_jax.errors import LingError
from ling_jax.files import read_text

# These take several values, and the later ones go to a hidden option.
_SEVERAL = {"--served-model-name": "--other-model-name", "--api-key": "--other-api-key"}
_LENGTHS = ("--max-model-len", "--max-num-batched-tokens")
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


class Given(NamedTuple):
    """A flag with its values. A positional argument has no name."""

    name: str
    values: list[str]


class VllmCommand(TyperCommand):
    """A command that takes vLLM's spellings, its `--config` file, and the flags in `VLLM_FLAGS`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self._split(args)
        files = [value for x in given if x.name == "--config" for value in x.values]
        overridden = {x.name or "--model" for x in given}
        from_files = [x for file in files for x in self._read_config(Path(file).expanduser())]
        given = [x for x in from_files if x.name not in overridden] + given

        words = []
        ignored: dict[str, list[str]] = {}
        for name, values in _with_dotted_keys_joined(given):
            if flag := self._vllm_flag(name):
                flag.check(name, values)
                ignored.setdefault(flag.reason, []).append(name)
            else:
                words += _as_words(name, values)
        rest = super().parse_args(ctx, words)
        for reason, names in ignored.items():
            note(f"Ignoring {', '.join(names)}: {reason}.")
        return rest

    def _own_option(self, name: str) -> TyperOption | None:
        options = (x for x in self.params if isinstance(x, TyperOption))
        return next((x for x in options if name in (*x.opts, *x.secondary_opts)), None)

    def _vllm_flag(self, name: str) -> Flag | None:
        negated = VLLM_FLAGS.get(name.replace("--no-", "--", 1))
        return VLLM_FLAGS.get(name) or (negated if negated and negated.is_switch else None)

    def _takes_value(self, name: str) -> bool:
        name, _, key = name.partition(".")
        if option := self._own_option(name):
            return not option.is_flag
        flag = self._vllm_flag(name)
        return bool(key) or (flag is not None and not flag.is_switch)

    def _split(self, args: list[str]) -> list[Given]:
        """Groups words into flags with their values. `--a_b` is the same as `--a-b`."""
        given: list[Given] = []
        words = deque(args)
        while words:
            word = words.popleft()
            if not word.startswith("-"):
                given.append(Given("", [word]))
                continue
            spelt, equals, value = word.partition("=")
            name = _hyphenated(spelt)
            values = [value] if equals else []
            if not equals and self._takes_value(name):
                if not words or words[0].startswith("--"):
                    raise LingError(f"{name} needs a value. Give one after it.")
                values.append(words.popleft())
            # Until the model has been named, a word after a value may be the model.
            has_model = any(x.name in ("", "--model", "--config") for x in given)
            while name in _SEVERAL and has_model and words and not words[0].startswith("-"):
                values.append(words.popleft())
            given.append(Given(name, values))
        return given

    def _read_config(self, path: Path) -> list[Given]:
        """Reads a YAML file whose keys are the flags' names."""
        try:
            settings = yaml.safe_load(read_text(path)) or {}
        except (yaml.YAMLError, RecursionError) as error:
            problem = " ".join(str(error).replace('"<unicode string>"', "it").split())
            raise LingError(f"{path} is not valid YAML ({problem:.200}). Correct it.") from None
        if not isinstance(settings, dict):
            raise LingError(f"{path} must hold lines such as `max-model-len: 4096`.")
        given = []
        for key, value in settings.items():
            name = _hyphenated(f"--{str(key).removeprefix('--')}")
            base = name.partition(".")[0]
            if base == "--config" or not (self._own_option(base) or self._vllm_flag(base)):
                raise LingError(f"{path}: {key!r:.60} is not an option. Correct it, or remove it.")
            if value is None:
                continue
            if self._takes_value(name):
                items = value if isinstance(value, list) and name in _SEVERAL else [value]
                given.append(Given(name, [_as_text(item) for item in items]))
            elif not isinstance(value, bool):
                raise LingError(f"{path}: {key} is {value!r:.60}. Give true or false.")
            elif value:
                given.append(Given(name, []))
            elif self._own_option(negated := name.replace("--", "--no-", 1)):
                given.append(Given(negated, []))
        return given


def _hyphenated(spelt: str) -> str:
    name, dot, key = spelt.partition(".")
    return name.replace("_", "-") + dot + key


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str, skipkeys=True)


def _with_dotted_keys_joined(given: list[Given]) -> list[Given]:
    """Turns `--flag.a.b 1 --flag.c x` into `--flag '{"a": {"b": 1}, "c": "x"}'`."""
    objects: dict[str, dict[str, Any]] = {}
    for dotted, values in (x for x in given if "." in x.name):
        *path, key = dotted.split(".")
        inner: dict[str, Any] = objects
        for step in path:
            if not isinstance(inner.get(step), dict):
                inner[step] = {}
            inner = inner[step]
        inner[key] = values[0]
        with suppress(ValueError, RecursionError):
            inner[key] = json.loads(values[0])
    plain = [x for x in given if "." not in x.name]
    if both := [x.name for x in plain if x.name in objects]:
        raise LingError(f"{both[0]} is given both whole and by its keys. Give it in one way.")
    return plain + [Given(name, [json.dumps(value)]) for name, value in objects.items()]


def _as_words(name: str, values: list[str]) -> list[str]:
    if not name:
        return values
    if not values:
        return [name]
    first, *others = values
    if name in _LENGTHS:
        first = _as_number(first)
    words = [f"{name}={first}"] if name.startswith("--") else [name, first]
    return words + [f"{_SEVERAL[name]}={value}" for value in others]


def _as_number(text: str) -> str:
    """Expands a length. As in vLLM, `1k` is 1,000, `1K` is 1,024 and `auto` is -1."""
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([kmKM])", text):
        return str(round(float(match[1]) * _MULTIPLIERS[match[2]]))
    return "-1" if text == "auto" else text
