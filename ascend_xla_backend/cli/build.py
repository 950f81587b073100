"""The build command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ascend_xla_backend.errors import AscendError
from ascend_xla_backend.files import Json
from ascend_xla_backend.operators import orchestrator
from ascend_xla_backend.operators.endpoint import Endpoint
from ascend_xla_backend.operators.gate import GateError
from ascend_xla_backend.operators.job import Options
from ascend_xla_backend.operators.request import read_request
from ascend_xla_backend.operators.state import State, as_json


def build(
    request: Annotated[str, typer.Argument(help="A .toml request, or words, or a file of words.")],
    out: Annotated[Path, typer.Option(help="A new folder, or a build to go on with.")],
    endpoint: Annotated[
        str | None, typer.Option(help="For words: the base URL of an OpenAI-compatible server.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The model to ask there.")] = None,
    constrain: Annotated[
        bool, typer.Option("--constrain", help="Have ling-jax or vLLM there enforce the grammar.")
    ] = False,
    rounds: Annotated[
        int, typer.Option(min=0, max=20, help="The most repairs, and the most refused replies.")
    ] = Options.rounds,
    in_json: Annotated[bool, typer.Option("--json", help="Print the outcome as JSON.")] = False,
) -> None:
    """Take a function, or words, to a verified and tuned operator. Run it again to resume."""
    options = Options(Endpoint(endpoint, model, constrain) if endpoint else None, rounds, _say)
    try:
        state = orchestrator.build(read_request(request), out, options)
    except AscendError as error:
        if not in_json:
            raise
        state = State(out, error=GateError.of(error, "usage").as_data(None))
    if in_json:
        print(as_json(_outcome(state)), end="")
    elif state.error:
        _say(f"error: the {state.error['stage']} gate stopped the build. See {out / 'log.md'}")
    else:
        print(f"Built. The report is {out / 'package' / 'report.md'}")
        if endpoint:
            print("If a model wrote the formula, confirm it there: no gate knows what you meant.")
    if state.error:
        raise typer.Exit(1)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _outcome(state: State) -> Json:
    return {
        "status": state.status,
        "stages": {name: record.status for name, record in state.stages.items()},
        "error": state.error,
        "package": None if state.error else str(state.folder / "package"),
    }
