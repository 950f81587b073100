"""A model family in one file. Its token mixer is a running mean of the tokens so far."""

from dataclasses import dataclass

import jax.numpy as jnp
from flax import nnx
from jax import Array

from ling_jax.models import CausalLM, ConfigKeys, Family, ModelConfig, common_fields
from ling_jax.modules import MLP, DecoderLayer, Linear, StatefulModule, Step, per_sequence


@dataclass(frozen=True, kw_only=True)
class ToyConfig(ModelConfig):
    num_hidden_layers: int
    intermediate_size: int


def parse_config(keys: ConfigKeys) -> ToyConfig:
    return ToyConfig(
        **common_fields(keys),
        num_hidden_layers=keys.integer("num_hidden_layers"),
        intermediate_size=keys.integer("intermediate_size"),
    )


class RunningMean(StatefulModule[Array]):
    """Projects the mean of a sequence's values up to each token. Its state is their sum."""

    scope = "running_mean"

    def __init__(self, hidden_size: int, *, rngs: nnx.Rngs) -> None:
        # Naming the channels `heads` lets tp split them, and their state with them.
        self.channels = hidden_size
        self.v_proj = Linear(hidden_size, self.channels, axes=("embed", "heads"), rngs=rngs)
        self.o_proj = Linear(self.channels, hidden_size, axes=("heads", "embed"), rngs=rngs)

    def cache_spec(self, drafts: int) -> object:
        return per_sequence(("heads", self.channels))

    def forward(self, x: Array, step: Step, cache: Array) -> tuple[Array, Array]:
        """`x` is [tokens, hidden], every row's tokens end to end. `cache` is [slots, channels]."""
        rows = step.rows
        row, _, is_real = rows.locate(len(x))
        values = jnp.where(is_real[:, None], self.v_proj(x), 0)

        # A row at position 0 starts afresh, whatever its slot last held.
        held = cache[rows.slots]
        before = jnp.where((rows.positions == 0)[:, None], 0, held)
        is_seen = (row[:, None] == row) & jnp.tri(len(x), dtype=bool)
        sums = before[row] + is_seen @ values

        # A row with no tokens is padding, and must leave its slot as it was.
        after = jnp.where((rows.lengths > 0)[:, None], before.at[row].add(values), held)
        means = sums / (1 + step.positions[:, None])
        return self.o_proj(means), cache.at[rows.slots].set(after)


def build(config: ToyConfig, *, rngs: nnx.Rngs) -> CausalLM:
    def layer() -> DecoderLayer[Array]:
        mixer = RunningMean(config.hidden_size, rngs=rngs)
        mlp = MLP(config.hidden_size, config.intermediate_size, rngs=rngs)
        return DecoderLayer(config.hidden_size, mixer, mlp, rngs=rngs)

    return CausalLM(config, [layer() for _ in range(config.num_hidden_layers)], rngs=rngs)


FAMILY = Family(
    name="Toy", architectures=("ToyForCausalLM",), parse_config=parse_config, build=build
)
