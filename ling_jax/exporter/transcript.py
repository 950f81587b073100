"""Runs an exported model's steps on the emulator, to record what its program must reproduce."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

import ascend_xla_backend as ascend
from ling_jax.engine import programs
from ling_jax.errors import LingError
from ling_jax.exporter.steps import Batches
from ling_jax.models.causal_lm import CausalLM
from ling_jax.modules.step import Step


@dataclass(frozen=True)
class Transcript:
    """A prompt, its greedy continuation, and the logits [token, vocab] that chose each token."""

    prompt: Sequence[int]
    tokens: Sequence[int]
    logits: np.ndarray


def transcribe(
    function: "ascend.Jitted", model: CausalLM, batches: Batches, prompt: Sequence[int], count: int
) -> Transcript:
    """Generates `count` tokens, and does not stop early."""
    weights = ascend.device_put(programs.weights_of(model))
    caches = jax.tree.map(ascend.DeviceArray.zeros, model.cache_shapes(batches.cache_size))

    def run(step: Step) -> tuple[np.ndarray, int]:
        nonlocal caches
        (logits, tokens), caches = function(weights, caches, (batches.for_every_replica(step),))
        return np.asarray(logits)[0], int(np.asarray(tokens)[0])

    chunk = batches.limits.prefill_chunk
    for start in range(0, len(prompt), chunk):
        results = [run(batches.prefill(prompt[start : start + chunk], start))]
    for position in range(len(prompt), len(prompt) + count - 1):
        _, token = results[-1]
        results.append(run(batches.decode(token, position)))
    logits = np.stack([scores for scores, _ in results])
    if not np.isfinite(logits).all():
        raise LingError("The model's logits are not finite. Test it with `generate --self-check`.")
    return Transcript(prompt, [token for _, token in results], logits)
