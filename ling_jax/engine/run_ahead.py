"""Lets a decode pass start before the host has seen the tokens of the pass before.

Those tokens go from one pass to the next on the device. So the host schedules, packs and dispatches
a step while the device is still running the last, and the device does not wait for it.
"""

from collections.abc import Mapping
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from ling_jax.engine.drawing import NOT_FINITE
from ling_jax.engine.requests import Generation
from ling_jax.engine.scheduler import Batches
from ling_jax.engine.sequence import Sequence

MAX_STOP_IDS = 8  # a reply with more waits for each of its tokens


class Links(NamedTuple):
    """Which rows of a decode pass take a token that is still on the device.

    Attributes:
        sources: [rows], the row of its replica's last pass that draws it, or -1 if the host has it.
        stop_ids: [rows, MAX_STOP_IDS], the tokens that would end its reply.
    """

    sources: Array
    stop_ids: Array


def link(batches: Batches, rows: int, sources: Mapping[Sequence, int]) -> Links:
    """Returns the links of a pass with `rows` in all, given each sequence's row in the last one."""
    own_sources = np.full((len(batches), rows // len(batches)), -1, np.int32)
    stop_ids = np.full((*own_sources.shape, MAX_STOP_IDS), NOT_FINITE, np.int32)
    for replica, batch in enumerate(batches):
        for row, work in enumerate(batch):
            sequence = work.sequence
            if isinstance(sequence, Generation) and sequence in sources:
                own_sources[replica, row] = sources[sequence]
                stop_ids[replica, row, : len(sequence.stop_ids)] = list(sequence.stop_ids)
    return Links(cast(Array, own_sources.ravel()), cast(Array, stop_ids.reshape(rows, -1)))


def feed(token_ids: Array, lengths: Array, drawn: Array, links: Links) -> tuple[Array, Array]:
    """Returns a decode pass's token ids and lengths [rows], with the tokens that were `drawn`.

    A row whose reply turns out to have ended becomes padding. Its recurrent state could not be
    rolled back, and the prefix cache wants it as it is.
    """
    is_linked = links.sources >= 0
    tokens = drawn[links.sources]
    is_stop = (tokens[:, None] == links.stop_ids).any(-1)
    has_ended = is_linked & (is_stop | (tokens == NOT_FINITE))
    return jnp.where(is_linked & ~has_ended, tokens, token_ids), jnp.where(has_ended, 0, lengths)
