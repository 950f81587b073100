"""The interface that an `LLM` offers to the server. It is not part of the public API."""

from typing import NamedTuple

from ling_jax.engine.engine import Engine
from ling_jax.llm.llm import LLM
from ling_jax.llm.request_builder import RequestBuilder


class Internals(NamedTuple):
    """What a front end needs in order to build requests and step the engine by itself."""

    engine: Engine
    request_builder: RequestBuilder


def internals_of(llm: LLM) -> Internals:
    """Returns the engine and the request builder that `llm` itself uses."""
    return Internals(llm._engine, llm._request_builder)
