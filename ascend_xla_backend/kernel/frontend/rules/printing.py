"""Printing from a kernel. The values are stored in a record, which the emulator formats."""

import json
import string
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.jax_internals import type_of
from ascend_xla_backend.kernel.frontend.blocks import Block
from ascend_xla_backend.kernel.frontend.interpreter import Context, KernelValue, as_block, rule
from ascend_xla_backend.kernel.frontend.refs import Ref
from ascend_xla_backend.program.memory import Tensor, constant_window


class _Field:
    """Stands for an operand while a format is filled in, and leaves a numbered field there."""

    def __init__(self, number: int) -> None:
        self.number = number


def _escaped(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _pieces(fmt: str, arguments: Sequence[object], keywords: dict[str, object]) -> Iterator[str]:
    """Yields a format whose fields name only operands, by number. Other values become text."""
    formatter = string.Formatter()
    automatic = count()
    for text, name, spec, conversion in formatter.parse(fmt):
        yield _escaped(text)
        if name is None:
            continue
        try:
            value, _ = formatter.get_field(name or str(next(automatic)), arguments, keywords)
        except (LookupError, AttributeError, TypeError):
            raise AscendError(
                f"the format {fmt!r} has a field that is not one of the values.",
                fix="Give one value for each pair of braces.",
            ) from None
        yield from _value(value, conversion, spec)


def _value(value: object, conversion: str | None = None, spec: str | None = None) -> Iterator[str]:
    if isinstance(value, _Field):
        yield f"{{{value.number}{f'!{conversion}' if conversion else ''}:{spec or ''}}}"
    elif any(isinstance(leaf, _Field) for leaf in jax.tree.leaves(value)):
        raise AscendError("a container of arrays cannot be printed.", fix="Print each array.")
    else:
        yield _escaped(format(string.Formatter().convert_field(value, conversion), spec or ""))


def _as_words(x: Array) -> Array:
    return x.astype(jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32)


@rule("debug_print")
def debug_print(
    context: Context,
    *operands: KernelValue,
    fmt: str,
    in_tree: PyTreeDef,
    static_args: Sequence[tuple[int, object]],
    **_: Any,
) -> list[Block]:
    builder = context.builder
    static = dict(static_args)
    fields = map(_Field, count())
    leaves = [static[n] if n in static else next(fields) for n in range(in_tree.num_leaves)]
    arguments, keywords = jax.tree.unflatten(in_tree, leaves)
    text = "".join(_pieces(fmt, arguments, keywords))
    if all(name is None for _, name, *_ in string.Formatter().parse(fmt)):  # the values follow it
        text = " ".join([_escaped(fmt), *(piece for x in arguments for piece in _value(x))])

    avals = [type_of(atom) for atom in context.equation.invars]
    described = [{"dtype": aval.dtype.name, "shape": list(aval.shape)} for aval in avals]
    header = json.dumps({"format": text, "values": described}).encode()
    words = max(sum(prod(aval.shape) for aval in avals), 1)
    record = Tensor("record", "workspace", "i32", (1, words))
    blocks = [x.load(builder) if isinstance(x, Ref) else as_block(x) for x in operands]
    widened = context.trace(lambda *arrays: list(map(_as_words, arrays)), *blocks)
    start = 0
    for block in widened or [Block.of(0, "i32")]:
        place = Ref.of(record, block.dtype, block.shape)
        replace(place, stored=block.dtype, offset=start).store(builder, block)
        start += prod(block.shape)
    builder.print(constant_window(np.frombuffer(header, np.uint8)[None], "u8"), record.whole())
    return []


@rule("debug_callback")
def debug_callback(context: Context, *operands: KernelValue, **params: Any) -> list[Block]:
    message = "the Ascend backend runs no callback. Use `pl.debug_print`, or write to an output."
    warnings.warn(f"{context.builder.source}: {message}", stacklevel=1)
    return []
