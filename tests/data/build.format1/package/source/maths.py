import jax


def f(x):
    y = x * 2
    squares = y * y
    return y * jax.lax.rsqrt(squares.mean(1))[:, None]
