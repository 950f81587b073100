"""The coverage command."""

import json
from functools import partial

import typer

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import DEFAULT_CHIP
from ascend_xla_backend.cli.arguments import ArraySpec, parse_keywords
from ascend_xla_backend.cli.targets import (
    Arrays,
    ChipOption,
    Keywords,
    Target,
    executable_of,
    function_of,
)
from ascend_xla_backend.cli.timing import AsJson
from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.graph.whole.gap_report import GapReport
from ascend_xla_backend.user_code import blaming_the_function


def coverage(
    target: Target,
    arrays: Arrays = None,
    chip: ChipOption = None,
    keywords: Keywords = None,
    as_json: AsJson = False,
) -> None:
    """List all that ascend.jit cannot compile in a function, which exits with 1.

    If there is nothing, list the kernels that are furthest from their roofline.
    """
    function = function_of(target)
    if not function:
        raise AscendError(
            f"coverage takes file.py:function or module:function, not {target}.",
            fix="For a model, use `python -m ling_jax coverage`.",
        )
    if not isinstance(function, ascend.Jitted):
        function = ascend.jit(partial(function, **parse_keywords(keywords or [])))
        keywords = None
    types = [ArraySpec.parse(text).type for text in arrays or ()]
    with blaming_the_function(target), ascend.emulate(chip or DEFAULT_CHIP):
        gaps = ascend.coverage(function, *types, **parse_keywords(keywords or []))
    whole = None if gaps else executable_of(target, function, arrays, chip, keywords)
    report = GapReport(target, gaps, ascend.profile(*whole) if whole else None)
    print(json.dumps(report.as_data(), indent=1) if as_json else report)
    if gaps:
        raise typer.Exit(1)
