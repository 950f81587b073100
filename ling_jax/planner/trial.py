"""Verifies layouts against one device, on a small random model of the same structure."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ling_jax.checkpoint.synthetic import write_random_checkpoint
from ling_jax.files import JsonObject
from ling_jax.llm import LLM
from ling_jax.models.config import text_settings
from ling_jax.models.registry import family_of, parse_config
from ling_jax.sampling import SamplingParams
from sharding import Layout
from sharding.devices import make_mesh

TOLERANCE = 2e-4
_PROMPT_TOKENS = 27
_REPLY_TOKENS = 5


@dataclass(frozen=True)
class Trial:
    """How far one layout's results are from those of one device."""

    layout: Layout
    logit_error: float
    same_tokens: bool

    @property
    def passed(self) -> bool:
        """Whether the logits are within the tolerance, and the greedy tokens the same."""
        return self.logit_error < TOLERANCE and self.same_tokens


def make_devices(layouts: Sequence[Layout]) -> None:
    """Creates enough CPU devices for every layout. Call it before JAX computes anything."""
    make_mesh(max(layouts, key=lambda layout: layout.devices))


def try_layouts(config: JsonObject, layouts: Sequence[Layout]) -> Iterator[Trial]:
    """Runs each layout in float32, and compares it with one device."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        ranks = math.lcm(*(layout.tp for layout in layouts))
        write_random_checkpoint(small_config(config, ranks), folder)
        logits, tokens = _run(folder, None)
        for layout in layouts:
            found_logits, found_tokens = _run(folder, layout)
            yield Trial(layout, float(np.abs(found_logits - logits).max()), found_tokens == tokens)


def small_config(config: JsonObject, ranks: int) -> JsonObject:
    """Returns the config of a small model that so many ranks split as they would this one."""
    plain = {**text_settings(config), "quantization_config": None, "eos_token_id": None}
    small = family_of(parse_config(plain)).shrink(plain, ranks)
    return {**small, "vocab_size": 64 * ranks}


def _run(folder: Path, layout: Layout | None) -> tuple[np.ndarray, list[list[int]]]:
    """Returns one prompt's logits and two prompts' replies, so that two replicas both work."""
    llm = LLM(folder, "xla", "float32", layout, max_model_len=64, max_num_seqs=1)
    prompts = np.random.default_rng(0).integers(64, size=(2, _PROMPT_TOKENS)).tolist()
    replies = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=_REPLY_TOKENS))
    return llm.logits(prompts[0]), [reply.token_ids for reply in replies]
