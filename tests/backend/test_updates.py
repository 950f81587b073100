"""Scatters, atomics, semaphores and the other ways in which a kernel keeps state."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plgpu

import ascend_xla_backend as ascend
from tests.backend.support import as_kernel, emulated, normal
from tests.backend.test_masks import checked, like


def whole_numbers(*shape, dtype=np.float32):
    """Values whose sums are exact in any order."""
    return np.random.default_rng(0).integers(-9, 9, shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, jnp.bfloat16])
def test_scatters_accumulate_duplicates_and_drop_or_clip_what_is_outside(dtype):
    def scatters(x, i, rows):
        return jnp.stack([
            x.at[i].add(rows),
            x.at[i].add(rows, mode="clip"),
            x.at[i].subtract(rows),
            x.at[i].multiply(rows),
            x.at[i, 2:6].min(rows[:, :4]),
            x.at[:, i].max(rows[:, :4].T),
            x.at[i[1:]].set(rows[1:]),
            x.at[i, i[::-1]].set(rows[:, 0]),
            x.at[i, i].add(rows[:, 0]),
            x.at[i, 1].min(rows[:, 0], mode="clip"),
            x.at[0, i].max(rows[:, 0]),
            x.at[0, i].multiply(rows[:, 0]),
            jax.vmap(lambda row, j: row.at[j].set(7))(x, i[:4]),
            jax.ops.segment_sum(rows, i, 4),
        ])  # fmt: skip

    arrays = whole_numbers(4, 8, dtype=dtype), np.array([2, 7, 2, -1, 0], np.int32)
    arrays += (whole_numbers(5, 8, dtype=dtype),)
    result, _ = checked(as_kernel(scatters), *arrays)
    np.testing.assert_array_equal(result, jax.jit(scatters)(*arrays))


def test_bincount_counts():
    i = abs(whole_numbers(50, dtype=np.int32))
    result, _ = checked(as_kernel(partial(jnp.bincount, length=7)), i)
    np.testing.assert_array_equal(result, np.bincount(i)[:7])


def test_a_grid_that_only_adds_atomically_runs_in_parallel():
    def kernel(x_ref, i_ref, zeros_ref, more_zeros_ref, sum_ref, counts_ref):
        plgpu.atomic_add(sum_ref, (slice(None),), x_ref[...].sum(0), mask=jnp.arange(8) < 7)
        plgpu.atomic_add(counts_ref, (i_ref[...],), jnp.ones(4, jnp.int32), mask=i_ref[...] != 1)

    x = whole_numbers(32, 8)
    i = abs(whole_numbers(32, dtype=np.int32))
    starts = np.ones(8, np.float32), np.zeros(10, np.int32)
    specs = [pl.BlockSpec((4, 8), lambda i: (i, 0)), pl.BlockSpec((4,), lambda i: (i,))]
    call = pl.pallas_call(
        kernel,
        [like(start) for start in starts],
        grid=(8,),
        in_specs=specs + [pl.BlockSpec()] * 2,
        input_output_aliases={2: 0, 3: 1},
    )
    (sums, counts), program = checked(call, x, i, *starts)
    np.testing.assert_array_equal(sums, 1 + x.sum(0) * (np.arange(8) < 7))
    np.testing.assert_array_equal(counts, np.bincount(i[i != 1], minlength=10))
    assert program.groups > 1


def test_other_atomics_run_the_grid_in_order_and_return_the_old_values():
    def kernel(x_ref, start_ref, unlocked_ref, state_ref, lock_ref, old_ref):
        names = ["add", "max", "min", "xchg", "or"]
        for row, name in enumerate(names):
            atomic = getattr(plgpu, f"atomic_{name}")
            operand = jnp.full(8, 4) if name == "or" else x_ref[...]
            old_ref[row] = atomic(state_ref, (row, slice(None)), operand)
        step = pl.program_id(0)
        old_ref[5] = jnp.full(8, plgpu.atomic_cas(lock_ref, step, 2 * step + 1))
        plgpu.debug_barrier()

    x = whole_numbers(4, 8, dtype=np.int32)
    start = np.zeros((5, 8), np.int32)
    call = pl.pallas_call(
        kernel,
        [like(start), like(start[0, 0]), jax.ShapeDtypeStruct((4, 6, 8), np.int32)],
        grid=(4,),
        in_specs=[pl.BlockSpec((None, 8), lambda i: (i, 0)), pl.BlockSpec(), pl.BlockSpec()],
        out_specs=[pl.BlockSpec(), pl.BlockSpec(), pl.BlockSpec((None, 6, 8), lambda i: (i, 0, 0))],
        input_output_aliases={1: 0, 2: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )
    (state, lock, old), _ = checked(call, x, start, start[0, 0])
    seen = np.pad(x, [(1, 0), (0, 0)])
    history = [f.accumulate(seen) for f in (np.add, np.maximum, np.minimum)] + [seen]
    np.testing.assert_array_equal(old[:, :4], np.stack(history, 1)[:-1])
    np.testing.assert_array_equal(state[:4], np.stack(history, 1)[-1])
    assert old[:, 4:, 0].tolist() == [[0, 0], [4, 1], [4, 3], [4, 3]] and lock == 7


def test_tritons_hints_and_its_approximate_tanh():
    x = normal(8)

    def kernel(x_ref, o_ref):
        o_ref[...] = plgpu.approx_tanh(x_ref[plgpu.max_contiguous(jnp.arange(8), 8)])

    np.testing.assert_allclose(emulated(pl.pallas_call(kernel, like(x)), x), np.tanh(x), 1e-5)


def test_state_semaphores_and_adding_copies_equal_the_interpreter():
    def kernel(x_ref, o_ref, counts, copies):
        def double(refs):
            refs[0][1:] = refs[0][1:] * 2 + refs[1][...] + x_ref[1:]
            o_ref[1] = refs[0][...]

        o_ref[0], _ = pl.run_state(double)((x_ref[...], x_ref[0, 0]))
        local = jax.new_ref(x_ref[...])
        local[0] += 1
        o_ref[2] = jax.freeze(local)
        pl.loop(0, 3)(lambda i: pl.semaphore_signal(counts.at[i % 2], i + 2))
        pl.semaphore_wait(counts.at[0], 5)
        o_ref[3] = jnp.full((4, 8), 10.0 * pl.semaphore_read(counts.at[0]))
        o_ref[3] += pl.semaphore_read(counts.at[1])
        copy = pltpu.make_async_copy(x_ref, o_ref.at[3], copies)
        copy.start(add=True)
        copy.wait()

    x = whole_numbers(4, 8)
    scratch = [pltpu.SemaphoreType.REGULAR((2,)), pltpu.SemaphoreType.DMA]
    result, _ = checked(pl.pallas_call(kernel, like(np.stack([x] * 4)), scratch_shapes=scratch), x)
    doubled = np.vstack([x[:1], 3 * x[1:] + x[0, 0]])
    np.testing.assert_array_equal(result, [doubled, doubled, x + np.eye(4, 1), x + 13])


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("semaphore_signal", lambda x, o, s, d: pl.semaphore_signal(s, device_id=1)),
        ("get_barrier_semaphore", lambda *_: pl.semaphore_wait(pltpu.get_barrier_semaphore())),
        ("make_async_remote_copy", lambda x, o, s, d: pltpu.async_remote_copy(x, o, d, d, 1)),
    ],
)
def test_what_needs_a_second_device_is_refused_by_name(name, use):
    def kernel(*refs):
        use(*refs)

    scratch = [pltpu.SemaphoreType.REGULAR, pltpu.SemaphoreType.DMA]
    call = pl.pallas_call(kernel, like(normal(8)), scratch_shapes=scratch)
    with pytest.raises(ascend.AscendError, match=f"`{name}`.* between devices.*shard_map"):
        ascend.compile(call, normal(8))


def test_a_bounded_slice_moves_only_its_own_rows():
    def kernel(ends_ref, x_ref, o_ref):
        o_ref[...] = x_ref[...] + pl.program_id(0)

    def rows(i, ends):
        return pl.ds(ends[i], ends[i + 1] - ends[i]), pl.ds(0, 8)

    x = normal(13, 8)
    ends = np.array([0, 3, 3, 11, 13], np.int32)
    block = pl.BlockSpec((pl.BoundedSlice(8), pl.BoundedSlice(16)), rows)
    call = pl.pallas_call(
        kernel, like(x), grid_spec=pltpu.PrefetchScalarGridSpec(1, (4,), [block], block)
    )
    result, _ = checked(partial(call, ends), x)
    np.testing.assert_array_equal(
        result, x + np.repeat(np.arange(4, dtype="f"), np.diff(ends))[:, None]
    )


def test_an_element_block_may_start_in_its_padding():
    def kernel(x_ref, o_ref):
        is_real = lax.iota(jnp.int32, 6) + 4 * pl.program_id(0) >= 2
        x = jnp.where(is_real, x_ref[...], 0)
        o_ref[...] = x[:4] + x[2:]

    x = normal(12)
    halo = pl.BlockSpec((pl.Element(6, (2, 0)),), lambda i: (4 * i,))
    out = pl.BlockSpec((4,), lambda i: (i,))
    call = partial(pl.pallas_call, kernel, like(x), grid=(3,), in_specs=[halo], out_specs=out)
    np.testing.assert_array_equal(checked(call(), x)[0], call(interpret=True)(x))


def test_a_kernel_prints_on_the_emulator(capfd):
    def kernel(x_ref, o_ref):
        x = o_ref[...] = x_ref[...]
        pl.debug_print("plain {{}}")
        pl.debug_print("step", pl.program_id(0), x[0] > 1)
        jax.debug.print("{name}: {0:.2f} {all}", x[1], all=x.astype(jnp.bfloat16), name="{x}")

    x = np.array([1.5, 2.25], np.float32)
    with ascend.emulate():
        jax.block_until_ready(pl.pallas_call(kernel, like(x), grid=(1,))(x))
    jax.effects_barrier()
    assert capfd.readouterr().out == "plain {{}}\nstep 0 True\n{x}: 2.25 [1.5 2.25]\n"


def test_a_kernel_can_emit_a_pipeline_of_its_own():
    def kernel(x_ref, o_ref):
        def step(x_block, o_block):
            @pl.when(pl.program_id(1) == 0)
            def _():
                o_block[...] = jnp.zeros_like(o_block)

            o_block[...] += x_block[...] * (pl.program_id(0) + 1)

        blocks = pl.BlockSpec((8, 128), lambda i, j: (i, j))
        sums = pl.BlockSpec((8, 128), lambda i, j: (i, 0))
        pltpu.emit_pipeline(step, grid=(3, 2), in_specs=[blocks], out_specs=[sums])(x_ref, o_ref)

    x = whole_numbers(20, 256)
    anywhere = pl.BlockSpec(memory_space=pl.ANY)
    call = pl.pallas_call(kernel, like(x[:, :128]), in_specs=[anywhere], out_specs=anywhere)
    expected = (x[:, :128] + x[:, 128:]) * (np.arange(20) // 8 + 1)[:, None]
    np.testing.assert_array_equal(checked(call, x)[0], expected)
    with pytest.raises(ValueError, match="cpu"):  # outside the emulator, JAX is as it was
        pltpu.get_tpu_info()
