import numpy as np
import pytest

from ling_jax import LingError, SamplingParams
from ling_jax.sampling import sample

LOGITS = np.append(np.log([0.15, 0.5, 0.05, 0.3]), -np.inf).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-30}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, [15, 50, 5, 30, 0]),
        ({"temperature": 0.5}, [15**2, 50**2, 5**2, 30**2, 0]),
        ({"temperature": 1, "top_k": 3}, [15, 50, 0, 30, 0]),
        ({"temperature": 1, "top_k": 99, "top_p": 0.79}, [0, 50, 0, 30, 0]),
        ({"temperature": 1, "top_p": 0.81}, [15, 50, 0, 30, 0]),
        ({"temperature": 1, "top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_come_from_the_stated_distribution(options, weights):
    random, params = np.random.default_rng(0), SamplingParams(**options)
    shares = np.bincount([sample(LOGITS, params, random) for _ in range(4000)], minlength=5) / 4000
    np.testing.assert_allclose(shares, np.array(weights) / sum(weights), atol=0.025)
    assert not shares[np.array(weights) == 0].any()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1), ("temperature", float("nan")), ("temperature", "hot"),
        ("temperature", 10**400), ("top_p", 0), ("top_p", 1.5), ("top_k", 2.5), ("seed", -1),
        ("max_tokens", 0), ("stop", [""]), ("stop", 5),
    ],
)  # fmt: skip
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(LingError, match=f"{name} is .* must be"):
        SamplingParams(**{name: value})
