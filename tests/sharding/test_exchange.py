"""The exchanges and the all-reduces on eight devices, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from sharding import parse_layout
from sharding.collectives import Group
from sharding.devices import make_mesh
from sharding.exchange import LocalExperts, Tokens, mix_across_ranks
from sharding.partitioning import Partitioning

EXPERTS, K, TOKENS = 32, 3, 13  # for each replica, and so few that they do not go round


@pytest.mark.parametrize("exchange", ["all_gather", "all_to_all"])
@pytest.mark.parametrize(
    "degrees", ["tp=8,ep=8", "dp=8,ep=8", "dp=4,tp=2,ep=4", "dp=2,tp=3,ep=2", "tp=8,ep=2"]
)
def test_no_token_is_dropped_however_skewed_the_routing(degrees, exchange, monkeypatch):
    # With dp=8 a rank's rows are longer than this, so their ids travel apart.
    monkeypatch.setattr("sharding.exchange.MAX_JOINED_BYTES", 4096)
    layout = parse_layout(f"{degrees},exchange={exchange},all_reduce=hierarchical", "a3")

    def route(x, real):  # a token carries its own choices and weights
        return jnp.where(real[:, None], x[:, :K].astype(int), EXPERTS), x[:, K : 2 * K]

    def on_rank(x, real, gains):
        def mix(x, chosen, weights):
            gain = gains.sum(1).at[chosen].get(mode="fill", fill_value=0)
            return x * (gain * weights).sum(1, keepdims=True)

        tokens = Tokens(x, x, real)
        term = mix_across_ranks(layout, tokens, route, LocalExperts(len(gains), mix), x.dtype)
        return Group(layout, layout.degree_axes("tp")).all_reduce(term)

    partition_spec = Partitioning(layout).spec
    tokens, stack = partition_spec(["tokens"]), partition_spec(["experts", "expert_mlp"])
    specs = {"in_specs": (tokens, tokens, stack), "out_specs": tokens, "check_vma": False}
    run = jax.jit(jax.shard_map(on_rank, mesh=make_mesh(layout), **specs))

    random, count = np.random.default_rng(0), layout.dp * TOKENS
    gains, weights = random.random((EXPERTS, 24), "f"), random.random((count, K), "f")
    for candidates in (np.arange(EXPERTS), np.arange(4), np.arange(EXPERTS - K, EXPERTS)):
        chosen = np.stack([random.permutation(candidates)[:K] for _ in range(count)])
        x = np.column_stack([chosen, weights, random.random(count)]).astype("f")
        real = random.random(count) < (0.8 if len(candidates) == EXPERTS else 1)
        expected = x * ((gains.sum(1)[chosen] * weights).sum(1) * real)[:, None]
        np.testing.assert_allclose(run(x, real, gains), expected, rtol=1e-5)
