"""The table that says which degree of a layout splits each logical axis of a model's arrays."""

from collections.abc import Iterator, Mapping

from sharding.errors import ShardingError

DEGREES = ("dp", "sp", "tp", "ep", "cp")

DEFAULT_RULES: Mapping[str, str | None] = {
    "heads": "tp",  # attention heads
    "kv_heads": "tp",  # key-value heads, which are never split further than `heads`
    "mlp": "tp",  # the hidden dimension of a dense or shared MLP
    "vocab": "tp",
    "experts": "ep",
    "expert_mlp": "tp",  # an expert's hidden dimension, split by what `experts` leaves over
    "embed": None,  # the residual stream
    "latent": None,  # a low-rank bottleneck
}


class Rules(Mapping[str, str | None]):
    """The default table with some rows replaced. It is immutable, so a Layout can be hashed."""

    def __init__(self, overrides: Mapping[str, str | None] | None = None) -> None:
        if not isinstance(overrides, Mapping | None):
            raise ShardingError(
                f'A layout\'s rules are {overrides!r:.60}. Give a mapping, such as {{"mlp": None}}.'
            )
        self._table = dict(DEFAULT_RULES)
        for axis, degree in (overrides or {}).items():
            _check_row(axis, degree)
            self._table[axis] = degree

    @property
    def overridden(self) -> list[str]:
        """The axes whose rows differ from the default."""
        return [axis for axis, degree in self.items() if degree != DEFAULT_RULES[axis]]

    def setting(self, axis: str) -> str:
        """Returns a row as it is written in a layout string, such as `rules.mlp=none`."""
        return f"rules.{axis}={self[axis] or 'none'}"

    def __getitem__(self, axis: str) -> str | None:
        return self._table[axis]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def __hash__(self) -> int:
        return hash(tuple(self._table.items()))

    def __repr__(self) -> str:
        return repr(self._table)


def _check_row(axis: object, degree: object) -> None:
    if axis not in DEFAULT_RULES:
        raise ShardingError(
            f"A layout cannot hold rules.{axis!s:.60}. There is a rule for each of "
            f"{', '.join(DEFAULT_RULES)}; the degrees alone split tokens and caches."
        )
    if degree is not None and degree not in DEGREES:
        raise ShardingError(
            f"A layout's rules.{axis} is {degree!r:.60}. Give one of {', '.join(DEGREES)}, or "
            "none to replicate the axis."
        )
