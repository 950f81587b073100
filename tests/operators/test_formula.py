import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_xla_backend.operators.formula import walk
from ascend_xla_backend.operators.formula.parse import parse_formula
from ascend_xla_backend.operators.gate import GateError

RECURRENCE = '''\
def f(x, decay):
    """A moving average."""
    def step(state, token):
        a, b = token
        state = state * nn.sigmoid(b) + a
        return state, state[::2] ** 2
    last, every = jax.lax.scan(step, jnp.zeros(x.shape[1:]), (x, decay))
    last -= every.astype(jnp.float32).sum(axis=(0, 1)) / len(x)
    return jnp.where(last > 0, -last, jnp.inf)[..., None].T
'''


def test_a_formula_means_what_python_would_make_of_it():
    x, decay = np.random.default_rng(0).random((2, 5, 6), np.float32)
    state, total = np.zeros(6), 0
    for a, b in zip(x, decay, strict=True):
        state = state / (1 + np.exp(-b)) + a
        total += (state[::2] ** 2).sum()
    last = state - total / 5
    actual = parse_formula(RECURRENCE)(decay=jnp.asarray(decay), x=jnp.asarray(x))
    np.testing.assert_allclose(actual, np.where(last > 0, -last, np.inf)[None], rtol=1e-5)


@pytest.mark.parametrize(
    "body",
    [
        "import os",
        "from os import system",
        "y = __import__('os')",
        "y = open('secret')",
        "y = jnp.load('secret')",
        "y = x.tofile('stolen')",
        "y = x.__class__",
        "y = jnp.exp.__globals__",
        "y = jnp",
        "y = jnp.exp",
        "y = eval('1')",
        "y = x(x)",
        "y = f(x)",
        "y = (lambda g: g(g))(x)",
        "y = [x for _ in x]",
        "y = f'{x}'",
        "y = jnp.sum(*x)",
        "y = lax.while_loop(x, x, x)",
        "x.T = 1",
        "while True: x = x + 1",
        "for _ in x: x = x + 1",
        "with x: y = 1",
        "def g(y): return g(y)",
        "def g(y=open('secret')): return y",
        "def g(y: open('secret')): return y",
        "y = " + "-" * 99 + "x",
    ],
)
def test_what_is_not_on_the_list_is_refused_before_any_of_it_is_evaluated(body):
    with pytest.raises(GateError, match="formula:2: a formula may not have"):
        parse_formula(f"def f(x):\n    {body}\n    return x")


DOUBLING = "".join(f"def g{n + 1}(x): return g{n}(g{n}(x))\n    " for n in range(40))


@pytest.mark.parametrize(
    "body",
    [
        "y = 9 ** 9 ** 9",
        "y = 'a' * 2000000000",
        "y = (1,) * 2000000000",
        "y = 99" + "; y = y * y" * 99,
        "y = (x, x)" + "; y = (y, y)" * 99,
        "y = (1).T",
        f"def g0(x): return x\n    {DOUBLING}y = g40(x)",
    ],
    ids=range(7),
)
def test_what_would_take_too_long_is_stopped(body):
    with pytest.raises(GateError, match="a formula may not have"):
        jax.make_jaxpr(parse_formula(f"def f(x):\n    {body}\n    return x"))(1.0)


def test_a_loop_inside_a_listed_function_is_stopped(monkeypatch):
    monkeypatch.setattr(walk, "MAX_EVENTS", 10**5)
    with pytest.raises(GateError, match="so much work"):
        jax.make_jaxpr(parse_formula("def f(x):\n    return jnp.zeros(jnp.arange(10**9))"))(1.0)


TOKENS = "x f g jnp . exp sum ( ) [ ] , + ** 2 : = open _ ' lambda if".split() + ["\n ", " "]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(TOKENS), max_size=8))
def test_any_text_is_refused_or_calls_nothing_unlisted(tokens):
    try:
        parse_formula("def f(x):\n return " + "".join(tokens))
    except GateError:
        return
    assert "open" not in tokens or "'" in tokens
