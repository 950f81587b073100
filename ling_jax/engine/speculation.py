"""Speculative verification decides which of a step's draft tokens are accepted.

At each position, a token is sampled exactly as it would be with no drafts, and the draft is
accepted if it is that token. Drafts therefore change neither the distribution nor a seed's reply.
"""

from collections.abc import Callable, Sequence

import numpy as np


def verify_drafts(
    drafts: Sequence[int], logits: np.ndarray, emit: Callable[[np.ndarray], int | None]
) -> int:
    """Emits tokens up to the first that differs from its draft, and returns the number accepted.

    Args:
        drafts: The guessed tokens that were fed after the sequence's last token.
        logits: [1 + drafts, vocab], after the last token and after each draft.
        emit: Samples a token from one row, appends it and returns it. It returns None instead if
            the reply has ended.
    """
    for position, draft in enumerate(drafts):
        if emit(logits[position]) != draft:
            return position
    emit(logits[len(drafts)])  # the bonus token, which follows the last accepted draft
    return len(drafts)
