"""The real configs, as shapes alone."""

import math

import jax
import numpy as np
import pytest
from flax import nnx

from ling_jax.checkpoint.names import parameters
from ling_jax.checkpoint.quantise import quantise_tensors
from ling_jax.checkpoint.shards import FlatTensor
from ling_jax.checkpoint.stored import DTYPES
from ling_jax.checkpoint.weights import describe_weights
from ling_jax.kernels.rows import Rows
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import parse_config, read_config
from ling_jax.modules.cache import CacheSize
from ling_jax.modules.step import Step
from tests.support import DATA, read_json


@pytest.mark.parametrize("name", ["flash", "tiny"])
def test_the_config_gives_exactly_the_published_tensors_without_allocating(name):
    listing = read_json(DATA / f"tensors.{name}.json")
    expected = {
        entry["name"].format(i=layer, e=expert): (tuple(entry["shape"]), entry["dtype"])
        for entry in listing["tensors"]
        for layer in entry.get("layers", [0])
        for expert in range(listing["num_experts"] if "{e}" in entry["name"] else 1)
    }
    found = parameters(abstract_model(read_config(DATA / f"config.{name}.json")))
    tensors = {name: (p.tensor_shape, p.published_dtype) for p in found for name in p.tensor_names}
    assert tensors == expected
    assert len(tensors) == listing["tensor_count"]
    assert sum(math.prod(p.array.shape) for p in found) == listing["parameter_count"]
    sizes = (math.prod(shape) * DTYPES[dtype].itemsize for shape, dtype in tensors.values())
    assert sum(sizes) == listing["total_bytes"]
    assert all(isinstance(p.array, jax.ShapeDtypeStruct) for p in found)


@pytest.mark.parametrize(
    ("backend", "dtype", "width", "tokens", "limit_mib"),
    [
        ("xla", "bfloat16", None, 1, 100),
        ("xla", "float32", None, 1, 100),
        pytest.param("xla", "bfloat16", None, 128, 100, marks=pytest.mark.slow),
        pytest.param("xla", "bfloat16", "int4", 1, 100, marks=pytest.mark.slow),
        ("cpu", "bfloat16", None, 1, 0.5),
        ("cpu", "float32", "int8", 1, 0.5),
        ("cpu", "bfloat16", "int4", 128, 50),
    ],
)
def test_a_step_copies_neither_the_weights_nor_the_caches(backend, dtype, width, tokens, limit_mib):
    """Four of tiny's layers hold 2.9 GB of weights and, here, 0.5 GB of caches or more."""
    config = parse_config(read_json(DATA / "config.tiny.json") | {"num_hidden_layers": 4})
    model = abstract_model(config, backend, dtype)
    tensors = {
        x.name: FlatTensor(x.name, DATA, "BF16", x.shape, 0, 2 * math.prod(x.shape))
        for x in parameters(model)
    }
    describe_weights(model, quantise_tensors(model, tensors, width) if width else tensors)
    graph, state = nnx.split(model)

    def forward(state, step, caches):
        model = nnx.merge(graph, state)
        hidden, caches = model.forward(step, caches)
        return model.head(hidden[-1:]), caches

    one = np.zeros(1, np.int32)
    rows = Rows(one, one, one, one, stride=1 if tokens == 1 else None)
    step = Step(np.zeros(tokens, np.int32), rows, one[None])
    caches = model.cache_shapes(CacheSize(slots=128, pages=1024))
    compiled = jax.jit(forward, donate_argnums=2).lower(state, step, caches).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < limit_mib * 2**20
