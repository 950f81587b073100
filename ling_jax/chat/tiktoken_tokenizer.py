"""Encodes and decodes text with a checkpoint's tiktoken.model, as Kimi's models need.

Each line of that file holds a token in base64 and its rank, which is also its id. The special
tokens take the ids after the last rank, and tokenizer_config.json names them.
"""

import re
from base64 import b64decode
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import tiktoken

from ling_jax.chat.base_tokenizer import BaseTokenizer, as_utf8
from ling_jax.chat.tokenizer_config import TokenizerConfig
from ling_jax.errors import LingError
from ling_jax.files import read_text

SPECIAL_IDS = 256
# tiktoken's regular expressions overflow their stack on long input, so the makers cut it up.
_LONGEST_TEXT = 400_000
_LONGEST_RUN = 25_000  # of white space, or of anything else
_LONG_RUN = re.compile(rf"(?<!\s)\s{{{_LONGEST_RUN},}}|(?<!\S)\S{{{_LONGEST_RUN},}}")


class TiktokenTokenizer(BaseTokenizer):
    """A byte-pair tokenizer that the `tiktoken` library runs. It adds no BOS."""

    def __init__(
        self, path: Path, split_pattern: str, reply_tags: Collection[str], config: TokenizerConfig
    ) -> None:
        """Reads the file at `path`. The tokens in `reply_tags` are decoded even if special."""
        ranks = _read_ranks(path)
        specials = _name_special_tokens(path, len(ranks), config)
        self._path = path
        self._encoding = tiktoken.Encoding(
            path.name, pat_str=split_pattern, mergeable_ranks=ranks, special_tokens=specials
        )
        self._special_token = re.compile(f"({'|'.join(map(re.escape, specials))})")
        self._missing_bytes = {byte for byte in range(256) if bytes([byte]) not in ranks}
        self.vocabulary = specials
        self.known_ids = frozenset(range(len(ranks) + SPECIAL_IDS))
        self.longest_token = max(map(len, [*ranks, *specials]))
        listed = config.listed_tokens.values()
        shown = {token["content"] for token in listed if token.get("special") is False}
        shown.update(reply_tags)
        self.control_tokens = {
            token_id: name for name, token_id in specials.items() if name not in shown
        }

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # Special tokens are found first, so that no cut in a long text can fall inside one.
        ids = []
        for number, piece in enumerate(self._special_token.split(text)):
            ids += [self.vocabulary[piece]] if number % 2 else self.encode_plain(piece)
        return ids

    def encode_plain(self, text: str) -> list[int]:
        data = as_utf8(text)
        if self._missing_bytes and (missing := self._missing_bytes.intersection(data)):
            raise LingError(
                f"{self._path} has no token for the byte {min(missing):#04x}, which the text "
                "holds. Fetch the file again, or leave that character out."
            )
        return [token for x in _short_pieces(text) for token in self._encoding.encode_ordinary(x)]

    def decode_all(self, token_ids: Sequence[int]) -> str:
        return self._encoding.decode([token for token in token_ids if token in self.known_ids])

    def token_bytes(self, count: int) -> list[bytes]:
        known = self._encoding.decode_tokens_bytes(range(min(count, len(self.known_ids))))
        return known + [b""] * (count - len(known))


def _short_pieces(text: str) -> Iterator[str]:
    for offset in range(0, len(text), _LONGEST_TEXT):
        block = text[offset : offset + _LONGEST_TEXT]
        start = 0
        for run in _LONG_RUN.finditer(block):
            for cut in range(run.start() + _LONGEST_RUN, run.end(), _LONGEST_RUN):
                yield block[start:cut]
                start = cut
        yield block[start:]


def _read_ranks(path: Path) -> dict[bytes, int]:
    """Returns each token's rank.

    tiktoken's own reader is not used. It keeps a copy under the file's path and never looks at
    the file again, and it fetches any path that looks like a URL.
    """
    ranks: dict[bytes, int] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        try:
            spelling, rank = line.split()
            token = b64decode(spelling, validate=True)
            is_repeated = token in ranks
            ranks[token] = int(rank)
        except ValueError:
            raise LingError(
                f"{path}:{number}: {line!r:.60} is not a token in base64 and its rank. "
                "Fetch the file again."
            ) from None
        if is_repeated:
            raise LingError(f"{path}:{number}: this token is listed twice. Fetch the file again.")
    if missing := set(range(len(ranks) or 1)).difference(ranks.values()):
        raise LingError(f"{path} has no token of rank {min(missing):,}. Fetch the file again.")
    return ranks


def _name_special_tokens(path: Path, first_id: int, config: TokenizerConfig) -> dict[str, int]:
    """Returns the id of each special token. One with no name gets the name that the makers give."""
    ids = range(first_id, first_id + SPECIAL_IDS)
    names = {token_id: token["content"] for token_id, token in config.listed_tokens.items()}
    if not names:
        raise LingError(
            f"{path} needs a tokenizer_config.json beside it, whose `added_tokens_decoder` names "
            "the special tokens. Fetch that file too."
        )
    if min(names) not in ids or max(names) not in ids:
        raise LingError(
            f"{path} has {first_id:,} tokens, so its special ids are {ids[0]} to {ids[-1]}, but "
            f"tokenizer_config.json names {min(names)} to {max(names)}. One of the two files "
            "is cut short or is another model's. Fetch them again."
        )
    specials = {names.get(number, f"<|reserved_token_{number}|>"): number for number in ids}
    if len(specials) < SPECIAL_IDS:
        raise LingError(
            f"The tokenizer_config.json beside {path} gives two ids one name. Fetch it again."
        )
    return specials
