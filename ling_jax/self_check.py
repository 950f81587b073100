"""Lets someone who has the real weights confirm that they run correctly here."""

from dataclasses import dataclass

import numpy as np

from ling_jax.llm import LLM

PARAGRAPH = (
    "The water cycle describes how water moves between the oceans, the atmosphere and the land. "
    "When the sun heats the surface of the sea, some of the water evaporates and rises into the "
    "air as vapor. As the air rises it cools, and the vapor condenses into tiny droplets that form "
    "clouds. When the droplets grow heavy enough, they fall back to the ground as rain or snow. "
    "Some of this water flows into rivers and lakes, and some of it soaks into the soil, where it "
    "is taken up by the roots of plants. In the end most of it returns to the ocean, and the cycle "
    "begins again."
)
DECODED_TOKENS = 32
# A trained model should find this paragraph easy. One with a wrong layer scores in the hundreds
# or worse, and guessing scores the size of the vocabulary.
MAX_PERPLEXITY = 30.0
MAX_CACHE_ERROR = {"float32": 1e-3, "bfloat16": 5e-2}


@dataclass(frozen=True)
class SelfCheck:
    tokens: int
    perplexity: float
    perplexity_passed: bool
    cache_error: float  # the mean difference in logits, over their standard deviation
    cache_passed: bool


def self_check(llm: LLM) -> SelfCheck:
    """Perplexity on a plain paragraph, and its last tokens decoded against one full pass."""
    ids = llm.encode(PARAGRAPH)
    full = llm.logits(ids).astype(np.float64)
    start = len(ids) - DECODED_TOKENS
    decoded = llm.logits(ids, decode_from=start)[start:]
    with np.errstate(all="ignore"):
        chosen = full[np.arange(len(ids) - 1), ids[1:]]
        perplexity = float(np.exp(np.mean(np.logaddexp.reduce(full[:-1], axis=1) - chosen)))
        error = float(np.abs(decoded - full[start:]).mean() / full[start:].std())
    return SelfCheck(
        len(ids), perplexity, perplexity < MAX_PERPLEXITY, error, error < MAX_CACHE_ERROR[llm.dtype]
    )
