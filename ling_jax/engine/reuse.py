"""Learns how likely a saved prefix is to be reused, from what became of others like it.

Prefixes are followed for a while after their eviction, as ARC's ghost entries are (Megiddo and
Modha, 2003). Otherwise a kind that was evicted early would never be seen to be of use.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple

HISTORY = 2048  # the prefixes that are followed
MOST_USES = 2  # that are told apart
_ENDING_BYTES = 512  # of a prefix's key, which stand for all of it once it has been evicted

# Where in its sequence a state was saved: inside the prompt, near its end, or after the reply.
Place = Literal["inside", "prompt", "reply"]


class Kind(NamedTuple):
    """Prefixes that are expected to be reused alike.

    Attributes:
        size: The logarithm, to base 4, of the prompt tokens that its sequence had to compute. It
            tells a document from the next turn of a chat.
        uses: How often it has been reused so far.
    """

    place: Place
    size: int
    uses: int = 0

    @classmethod
    def of(cls, place: Place, computed_tokens: int) -> "Kind":
        return cls(place, computed_tokens.bit_length() // 2)


@dataclass(eq=False)
class Record:
    """What is known of one prefix: the kinds that it has been, of which the last is current."""

    kinds: list[Kind]


class ReuseHistory:
    """The latest prefixes that were saved or reused, whether or not they are still cached."""

    def __init__(self) -> None:
        self._records: dict[tuple[int, bytes], Record] = {}  # the least recently used first
        self._seen = Counter[Kind]()
        self._reused = Counter[Kind]()

    def note_save(self, key: bytes, kind: Kind) -> Record:
        """Returns the record of a prefix, which keeps its past if it has been saved before."""
        name = _name(key, len(key))
        if not (record := self._records.pop(name, None)):
            record = Record([kind])
            self._seen[kind] += 1
        self._records[name] = record
        if len(self._records) > HISTORY:
            self._forget(self._records.pop(next(iter(self._records))))
        return record

    def note_prompt(self, key: bytes) -> None:
        """Counts a reuse of the longest known prefix of a prompt."""
        lengths = sorted({length for length, _ in self._records if length <= len(key)})
        names = (_name(key, length) for length in reversed(lengths))
        if not (name := next(filter(self._records.__contains__, names), None)):
            return
        record = self._records[name] = self._records.pop(name)
        kind = record.kinds[-1]
        if len(record.kinds) <= MOST_USES + 1:  # so that one popular prefix counts only so often
            record.kinds.append(kind._replace(uses=min(kind.uses + 1, MOST_USES)))
            self._reused[kind] += 1
            self._seen[record.kinds[-1]] += 1

    def chance(self, record: Record) -> float:
        """Returns the share of prefixes like this one that were reused, by Laplace's rule."""
        kind = record.kinds[-1]
        return (self._reused[kind] + 1) / (self._seen[kind] + 2)

    def _forget(self, record: Record) -> None:
        self._seen.subtract(record.kinds)
        self._reused.subtract(record.kinds[:-1])


def _name(key: bytes, length: int) -> tuple[int, bytes]:
    """Two prefixes with one name are confused here, which can only mislead an eviction."""
    return length, key[max(0, length - _ENDING_BYTES) : length]
