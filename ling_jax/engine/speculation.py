"""Speculative verification decides which of a step's draft tokens are accepted.

At each position, a token is sampled exactly as it would be with no drafts, and the draft is
accepted if it is that token. Drafts therefore change neither the distribution nor a seed's reply.
"""

from collections.abc import Callable, Sequence

import numpy as np

# What a pass gives for one position: the token that the device drew, or logits [vocab] to draw by.
Prediction = int | np.ndarray


def verify_drafts(
    drafts: Sequence[int],
    predictions: Sequence[Prediction],
    emit: Callable[[Prediction], int | None],
) -> int:
    """Emits tokens up to the first that differs from its draft, and returns the number accepted.

    Args:
        drafts: The guessed tokens that were fed after the sequence's last token.
        predictions: One after the last token, and one after each draft.
        emit: Appends a prediction's token, and returns it, or None if the reply has ended.
    """
    for position, draft in enumerate(drafts):
        if emit(predictions[position]) != draft:
            return position
    emit(predictions[len(drafts)])  # the bonus token, which follows the last accepted draft
    return len(drafts)
