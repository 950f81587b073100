"""The axes of the device mesh, and the degrees that run along them.

Experts reuse the devices of dp, sp and tp, so each of those degrees has two parts: the one that ep
takes, and the rest. Each part is then factored into primes, with a mesh axis for each. So an array
can be split by any divisor of a degree and replicated over the remainder, as key-value heads are
when there are fewer of them than tp ranks.

For example, tp=8 with ep=2 has the axes tp_ep, tp_rest and tp_rest_2, each of size 2.
"""

import math
from collections.abc import Iterable, Iterator, Mapping

MeshAxes = tuple[str, ...]


def mesh_shape(dp: int, sp: int, tp: int, ep: int) -> dict[str, int]:
    """ep takes all that it can from tp, whose ranks are neighbours, then from sp, then from dp."""
    tp_ep = math.gcd(ep, tp)
    sp_ep = math.gcd(ep // tp_ep, sp)
    dp_ep = ep // tp_ep // sp_ep
    parts = {
        "dp_rest": dp // dp_ep,
        "dp_ep": dp_ep,
        "sp_rest": sp // sp_ep,
        "sp_ep": sp_ep,
        "tp_ep": tp_ep,
        "tp_rest": tp // tp_ep,
    }
    shape = {}
    for part, size in parts.items():
        for number, factor in enumerate(list(_prime_factors(size)) or [1], 1):
            shape[part if number == 1 else f"{part}_{number}"] = factor
    return shape


def axes_of_degree(shape: Mapping[str, int], degree: str, cp: int) -> MeshAxes:
    """Returns the mesh axes of a degree, leaving out those of size 1."""
    axes = [axis for axis, size in shape.items() if size > 1]
    if degree == "cp":  # the innermost ranks of a replica
        in_replica = [axis for axis in axes if not axis.startswith("dp")]
        return dividing_axes(shape, reversed(in_replica), cp)
    return tuple(axis for axis in axes if degree in axis.split("_"))


def dividing_axes(shape: Mapping[str, int], axes: Iterable[str], count: int) -> MeshAxes:
    """Returns as many of `axes` as together divide `count`, taking them in order."""
    taken = []
    for axis in axes:
        if count % shape[axis] == 0:
            taken.append(axis)
            count //= shape[axis]
    return tuple(taken)


def _prime_factors(number: int) -> Iterator[int]:
    factor = 2
    while number > 1:
        while number % factor == 0:
            yield factor
            number //= factor
        factor += 1
