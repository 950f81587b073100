"""The recurrent layers. Every test in this folder runs on each of them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
import pytest
from flax import nnx

from ling_jax.modules import KDA, GatedDeltaNet, LightningAttention
from tests.recurrent import oracles

HIDDEN = 32
RATES = [0.002, 0.1, 0.8, 30]


class Kind(NamedTuple):
    """A layer of four heads of 16, its oracle, and the inputs that it gives the kernels."""

    build: Callable
    oracle: Callable
    lower_bound: float | None = None
    key_heads: int = 4
    decays: int = 16
    has_beta: bool = True

    def layer(self):
        """Gives every head and channel its own parameters. Some gates reach -100 or so."""
        layer, normal = self.build(rngs=nnx.Rngs(0)), np.random.default_rng(0).normal
        for path, parameter in nnx.to_flat_state(nnx.state(layer, nnx.Param)):
            if parameter.ndim == 1:
                changed = parameter[...] + normal(size=parameter.shape) / 4
                if path == ("A_log",):
                    changed = np.log([0.5, 1, 16, 200])
                parameter[...] = jax.numpy.asarray(changed, "float32")
        return layer


KINDS = {
    "kda": Kind(partial(KDA, HIDDEN, 4, 16), oracles.kda, lower_bound=-5.0),
    "kda_unbounded": Kind(
        partial(
            KDA, HIDDEN, 4, 16, lower_bound=None, low_rank_gates=True, full_rank_output_gate=True
        ),
        oracles.kda,
    ),
    "gdn": Kind(
        partial(GatedDeltaNet, HIDDEN, 2, 4, 16, 16, conv_size=3),
        oracles.gated_delta_net,
        key_heads=2,
        decays=1,
    ),
    "lightning": Kind(
        partial(LightningAttention, HIDDEN, 4, 16, decay_rates=RATES, norm_groups=2),
        oracles.lightning,
        decays=1,
        has_beta=False,
    ),
}


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    return KINDS[request.param]
