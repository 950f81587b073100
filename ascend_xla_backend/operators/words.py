"""What a language model is asked, and what is taken from its reply."""

import json
from collections.abc import Mapping, Sequence

from ascend_xla_backend.chip import shipped_chip
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json
from ascend_xla_backend.operators.formula.vocabulary import METHODS, NAMES, PROPERTIES
from ascend_xla_backend.operators.gate import GateError

MAX_TOLERANCE = 0.05  # a model may not pass a gate by loosening it
_KEYS = ("name", "inputs", "formula", "tolerance", "chip", "target_us")
_EXAMPLE = {
    "name": "scaled_softmax",
    "inputs": {"x": {"shape": [64, 128], "dtype": "float32", "range": [-8, 8]}},
    "formula": "def scaled_softmax(x):\n    y = x / 2\n    return nn.softmax(y, axis=-1)",
}
_INSTRUCTIONS = f"""\
Turn the user's description of a tensor operator into one JSON object, and reply with only that:

{json.dumps(_EXAMPLE)}

`inputs` has one entry for each argument of the formula. A dtype is float32, float16, bfloat16,
int32, int8 or bool. `range` holds the lowest and highest value that the input can have.
Add `tolerance` (relative), `chip` or `target_us` (microseconds) only if the user gives them.

`formula` is one Python function of whole arrays, as in jax.numpy. It may have assignments, inner
functions and a last return. It may not have imports, loops, if, lambda, annotations or defaults.
For a recurrence, use lax.scan(step, init, xs) with an inner function as `step`.
It may name: {", ".join(NAMES)}.
Arrays have: {", ".join(sorted(PROPERTIES | METHODS))}."""


def conversation(
    table: Mapping[str, Json], refused: Sequence[tuple[str, str]]
) -> list[dict[str, str]]:
    """Returns the messages that ask a model for a specification.

    `table` is the user's request, and `refused` has earlier replies with the gates' errors.
    """
    fixed = {key: value for key, value in table.items() if key in _KEYS}
    asked = str(table["words"])
    if fixed:
        asked += f"\n\nThese are fixed: {json.dumps(fixed, default=str)}"
    turns = [("system", _INSTRUCTIONS), ("user", asked)]
    for reply, error in refused:
        turns += ("assistant", reply), ("user", f"That was refused: {error}\nReply again, in full.")
    return [{"role": role, "content": content} for role, content in turns]


def read_reply(reply: str) -> dict[str, Json]:
    """Takes a request's table from a model's reply. It can name no file and no module."""
    answer = reply.rpartition("</think>")[2]
    try:
        table, _ = json.JSONDecoder(strict=False).raw_decode(answer, answer.index("{"))
    except (ValueError, RecursionError):
        raise GateError("refused", "the reply has no JSON object.", "Reply with one.") from None
    if "function" in table:  # what a model means by that is the formula
        table.setdefault("formula", table.pop("function"))
    table = {key: value for key, value in table.items() if value is not None}
    if unknown := [key for key in table if key not in _KEYS]:
        message = f"a reply may not have {unknown[0][:40]!r}."
        raise GateError("refused", message, f"Give only {', '.join(_KEYS)}.")
    if "formula" not in table:
        raise GateError("refused", "the reply has no `formula`.", "Add one.")
    if isinstance(tolerance := table.get("tolerance"), int | float) and tolerance > MAX_TOLERANCE:
        raise AscendError(f"`tolerance` is {tolerance}.", fix=f"Give at most {MAX_TOLERANCE}.")
    if "chip" in table:
        table["chip"] = shipped_chip(str(table["chip"])).name
    return dict(table)
