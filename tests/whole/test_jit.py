"""ascend.jit against jax.jit, on functions that exercise each stage of its compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import ascend_xla_backend as ascend
from ascend_xla_backend.program.steps import Branch, Loop, walk


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def double(x, **options):
    def kernel(x_ref, y_ref):
        y_ref[...] = 2 * x_ref[...]

    like = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return pl.pallas_call(kernel, like, interpret=True, name="double", **options)(x)


def double_in_place(x):
    return double(x, input_output_aliases={0: 0})


def agrees(function, *arguments, **options):
    """Runs a function shuffled, and holds it to XLA. Returns its Executable, which must be safe."""
    step = ascend.jit(function, **options)
    with ascend.emulate(shuffle=1):
        found = step(*arguments)
    expected = jax.jit(function)(*arguments)
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        np.testing.assert_allclose(ours.astype(float), theirs.astype(float), rtol=1e-4, atol=1e-5)
    executable = step.compile(*arguments)
    assert [x for x in ascend.check(executable) if x.severity != "unproved"] == []
    assert str(ascend.parse(str(executable))) == str(executable)
    return executable


def test_kernels_are_kept_and_all_between_them_is_generated():
    table = normal(16)
    executable = agrees(lambda x: {"y": jnp.tanh(double(x * table + 1)).sum(1)}, normal(8, 16))
    assert any("double" in program.name for program in executable.programs)


def test_results_may_be_arguments_constants_views_repeats_and_empty():
    def function(x, flag):
        y = x + 1
        return x, y, y.reshape(-1), np.arange(3), 2.5, x[:0], ~flag, x.view(jnp.uint8)

    agrees(function, normal(2, 4), True)


def test_an_update_in_place_spares_an_operand_that_is_read_later():
    agrees(lambda x: (lambda y: double_in_place(y) + y)(x + 1) + double_in_place(x), normal(8, 8))


def test_a_donated_array_is_updated_in_place_and_stays_on_the_device():
    def write(pool, slot, row):
        return pool.at[slot].set(row), pool[slot]

    step = ascend.jit(write, donate_argnums=0, keep_on_device=True)
    original = jnp.zeros((4096, 8))
    first, _ = step(ascend.device_put(original), 5, normal(8))
    second, old = step(first, 5, normal(8, seed=1))
    np.testing.assert_array_equal(old, normal(8))
    np.testing.assert_array_equal(np.asarray(second)[5], normal(8, seed=1))
    assert not original.any()
    assert step.compile(second, 5, normal(8)).activation_bytes < original.nbytes / 8
    with pytest.raises(ascend.AscendError, match="donated"):
        step(first, 5, normal(8))


def test_a_loop_runs_as_often_as_its_data_says_and_may_swap_its_carries():
    def function(x, y):
        def body(carry):
            a, b, n = carry
            return b, double_in_place(a) + y, n + 1

        return lax.while_loop(lambda carry: abs(carry[0]).sum() < 500, body, (x, y, 0))

    executable = agrees(function, normal(8, 8), normal(8, 8, seed=1))
    assert any(isinstance(step, Loop) for step in executable.steps)


def test_a_scan_round_a_kernel_is_a_loop():
    def function(xs):
        return lax.scan(lambda c, x: (double(c) + x, c), xs[0], xs, reverse=True)

    assert len(agrees(function, normal(9, 8, 8)).launches) < 9


def test_a_loop_under_vmap_stops_for_each_element():
    agrees(
        jax.vmap(lambda n: lax.while_loop(lambda x: x < 50, lambda x: x * 3, n)), np.arange(1, 5)
    )


def test_only_the_chosen_branch_runs():
    def function(n, x):
        return lax.switch(n, [lambda x: x, double_in_place, jnp.exp], x + 1)

    for n in range(3):
        before = sum(count for (name, _), count in ascend.launches().items() if "double" in name)
        executable = agrees(function, n, normal(8, 8))
        after = sum(count for (name, _), count in ascend.launches().items() if "double" in name)
        assert after - before == (n == 1)
    assert any(isinstance(step, Branch) for step in walk(executable.steps))


@pytest.fixture(scope="module")
def mesh():
    return Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("a", "b"))


def test_each_collective_gives_what_xla_gives(mesh):
    def on_rank(x):
        return (
            lax.psum(x, "a") + lax.axis_index(("b", "a")),
            lax.pmax(x, ("a", "b"), axis_index_groups=[[0, 3], [1, 2]]),
            lax.all_gather(x, ("b", "a"), axis=1, tiled=True),
            lax.all_gather(x, "b", axis=2),
            lax.psum_scatter(x, "b", scatter_dimension=1, tiled=True),
            lax.all_to_all(x, "a", 1, 0, tiled=True),
            lax.all_to_all(x, "a", 0, 1),
            lax.ppermute(x, ("a", "b"), [(0, 1), (1, 2)]),
        )

    specs = {"in_specs": P("a", "b"), "out_specs": P(("a", "b"))}
    executable = agrees(jax.shard_map(on_rank, mesh=mesh, check_vma=False, **specs), normal(4, 8))
    assert (executable.ranks, len(executable.collectives)) == (4, 8)
    assert executable.arguments[0].shape == (2, 4)


def test_a_permutation_over_axes_out_of_the_meshs_order_is_refused(mesh):
    def on_rank(x):
        return lax.ppermute(x, ("b", "a"), [(0, 1), (1, 2)])

    function = jax.shard_map(on_rank, mesh=mesh, in_specs=P("a", "b"), out_specs=P("a", "b"))
    with pytest.raises(ascend.AscendError, match="in the mesh's order"):
        ascend.jit(function)(normal(4, 8))


def test_work_outside_a_shard_map_is_done_by_every_rank(mesh):
    def function(x):
        total = jax.shard_map(
            lambda x: lax.psum(x, "b"), mesh=mesh, in_specs=P("a", "b"), out_specs=P("a")
        )
        return total(x)[1:] + x.sum()

    agrees(function, normal(4, 8))


def test_ranks_that_part_ways_at_a_collective_are_an_error_and_not_a_hang(mesh):
    def on_rank(x):
        return lax.cond(lax.axis_index("a") == 0, lambda: lax.psum(x, "a"), lambda: x)

    function = jax.shard_map(on_rank, mesh=mesh, in_specs=P("a"), out_specs=P("a"), check_vma=False)
    with pytest.raises(ascend.AscendError, match="never reaches"):
        ascend.jit(function)(normal(4, 8))


@pytest.mark.parametrize("kernel", [double, jnp.sin])
def test_equal_layers_share_their_programs_and_their_memory(kernel):
    def stack(depth):
        def function(x, weights):
            for w in weights:
                x = x + jnp.tanh(kernel(x) @ w)
            return x

        types = jax.ShapeDtypeStruct((4096, 128), jnp.float32), [normal(128, 128)] * depth
        return ascend.jit(function).compile(*types)

    short, long = stack(3), stack(12)
    assert len(long.programs) >= 12
    assert len(set(map(id, long.programs))) == len(set(map(id, short.programs)))
    assert long.arena_bytes == short.arena_bytes


def test_a_deep_function_with_no_kernels_is_right_across_its_layers():
    def function(x, weights):
        scale = x.sum(1, keepdims=True)
        kept = []
        for w in weights:
            kept.append(jnp.where(jnp.tri(16, dtype=bool), x @ w, 0))
            x = jnp.tanh(kept[-1] / scale) + x
        return x, kept[1], sum(kept)

    agrees(function, normal(16, 16), [normal(16, 16, seed=n) for n in range(4)])


def test_an_optimization_barrier_has_its_operand_stored():
    def arena(barrier):
        return ascend.jit(lambda x: barrier(x + 1) * 2).compile(normal(64, 64)).arena_bytes

    assert (arena(lambda x: x), arena(lax.optimization_barrier)) == (0, 64 * 64 * 4)


def test_it_can_be_called_under_jax_jit_and_inside_itself():
    inner = ascend.jit(lambda x, power: x**power, static_argnames="power")
    x = normal(4, 4)
    np.testing.assert_allclose(jax.jit(lambda x: inner(x, power=2) + 1)(x), x**2 + 1, rtol=1e-6)
    np.testing.assert_allclose(ascend.jit(lambda x: inner(x, power=3) + 1)(x), x**3 + 1, rtol=1e-5)


def test_arguments_are_named_and_sharded_as_for_jax_jit():
    x = normal(4, 8)
    for naming in {"static_argnames": "n"}, {"static_argnums": 1}:
        step = ascend.jit(lambda x, n: x[:n], **naming)
        assert (step(x, 2).shape, step(x, n=3).shape) == ((2, 8), (3, 8))
    assert ascend.jit(lambda *given: given[0][: given[1]], static_argnums=-1)(x, 2).shape == (2, 8)
    given = jnp.asarray(x) + 0
    ascend.jit(lambda x: x + 1, donate_argnames="x")(given)
    assert given.is_deleted()

    mesh = jax.make_mesh((4,), ("a",))
    total = jax.shard_map(lambda x: lax.psum(x, "a"), mesh=mesh, out_specs=P())
    agrees(total, jax.device_put(x, NamedSharding(mesh, P("a"))))


def test_random_keys_pass_in_and_out_and_parsed_text_runs():
    step = ascend.jit(lambda key: jax.random.split(key, 3))
    key = jax.random.key(1)
    expected = jax.random.key_data(jax.random.split(key, 3))
    np.testing.assert_array_equal(jax.random.key_data(step(key)), expected)
    [found] = ascend.run(ascend.parse(str(step.compile(key))), key)
    np.testing.assert_array_equal(found.reshape(3, 2), expected)


def test_functions_that_differ_in_one_operand_are_not_taken_for_each_other(mesh):
    def function(is_swapped):
        def on_rank(x, y):
            a = x * 2
            b = a + lax.axis_index("a")
            first, second = (y, a) if is_swapped else (a, y)
            return (first - second) * b

        return jax.shard_map(on_rank, mesh=mesh, in_specs=P("a"), out_specs=P("a"), check_vma=False)

    for is_swapped in False, True:
        agrees(function(is_swapped), normal(4), normal(4, seed=1))


def test_a_broadcast_may_transpose_in_a_kernel_or_outside():
    def turned(x):
        return lax.broadcast_in_dim(x, x.shape[::-1], (1, 0))

    def kernel(x_ref, y_ref):
        y_ref[...] = turned(x_ref[...])

    like = jax.ShapeDtypeStruct((16, 8), jnp.float32)
    agrees(lambda x: (turned(x), pl.pallas_call(kernel, like, interpret=True)(x)), normal(8, 16))


def test_no_result_depends_on_earlier_calls_or_on_later_changes_to_an_array():
    table = np.ones(4, np.float32)
    step = ascend.jit(lambda x: x + table)
    held = ascend.device_put(table)
    step(held)
    table[:] = 7
    np.testing.assert_array_equal(step(held), np.full(4, 2))
    with pytest.raises(ascend.AscendError, match="passed twice"):
        ascend.jit(jnp.add, donate_argnums=1)(held, held)

    bits = ascend.jit(lambda key: jax.random.bits(key, (4,)))
    key = jax.random.key(0)
    for is_partitionable in True, False:
        with jax.threefry_partitionable(is_partitionable):
            np.testing.assert_array_equal(bits(key), jax.random.bits(key, (4,)))

    outer = jax.jit(lambda x: step(x))
    with ascend.emulate():
        ascend.jit(outer)(table)
        assert "callback" in str(jax.make_jaxpr(outer)(table))


def test_a_scatter_with_no_indices_writes_the_whole_array():
    agrees(lambda x: (x * 2).at[:].add(x) + jnp.ones_like(x).at[...].set(x), normal(8, 16))


def test_what_cannot_be_compiled_is_an_error_at_its_line():
    with pytest.raises(ascend.AscendError, match=r"test_jit.py:\d+: `fft`"):
        ascend.jit(lambda x: lax.fft(x, "RFFT", (8,)).real)(normal(8))
    with pytest.raises(ascend.AscendError, match="debug_"):
        ascend.jit(lambda x: jax.debug.print("{}", x))(normal(8))
    with pytest.raises(ascend.AscendError, match="Its own `compile`"):
        ascend.compile(ascend.jit(double), normal(8, 8))
    with pytest.raises(ascend.AscendError, match="static_argnums"):
        ascend.jit(lambda x, mode: x)(normal(8), "fast")


def test_coverage_lists_every_gap_with_its_count_and_line():
    def kernel(x_ref, y_ref):
        y_ref[...] = lax.digamma(x_ref[...])

    def function(x):
        for _ in range(3):
            x = double(lax.lgamma(x))
        x = lax.linalg.cholesky(x, symmetrize_input=False)
        x, _ = lax.scan(lambda c, _: (lax.bessel_i0e(c), None), x, length=100)
        return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    gaps = ascend.coverage(function, jax.ShapeDtypeStruct((8, 8), jnp.float32))
    first = kernel.__code__.co_firstlineno
    found = {(gap.primitive, gap.count, gap.source.line - first) for gap in gaps}
    assert found == {("digamma", 1, 1), ("lgamma", 3, 5), ("cholesky", 1, 6), ("bessel_i0e", 1, 7)}
    assert ascend.coverage(lambda x: double(jnp.exp(x)), normal(8, 8)) == []
