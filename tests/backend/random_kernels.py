"""Random kernels, each written once and run both by Pallas and by a plain NumPy loop over its grid.

Values are small whole numbers, which every dtype holds exactly, so the two must agree exactly.
"""

from dataclasses import dataclass
from itertools import product
from random import Random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plgpu

from ascend_xla_backend.chip import extend_chip

FLOATS = [np.float32, np.float32, jnp.bfloat16, np.float16]
INTEGERS = [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32]
FLOAT8 = [jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz]
SIZES = [1, 2, 3, 4, 8, 9, 16, 17, 32, 34, 64, 100, 126, 130, 200, 300]


class WithNumPy:
    xp = np

    @staticmethod
    def cond(condition, yes, no):
        return yes() if condition else no()

    @staticmethod
    def fori_loop(start, stop, body, carry):
        for i in range(start, stop):
            carry = body(i, carry)
        return carry

    @staticmethod
    def ds(start, size):
        return slice(start, start + size)

    @staticmethod
    def dot(a, b, axes):
        return np.tensordot(a.astype(np.float32), b.astype(np.float32), axes)

    @staticmethod
    def add_at(x, indices, updates):
        total = x.copy()
        np.add.at(total, indices, updates)
        return total

    @staticmethod
    def load(ref, start, mask, other):
        """Loads a window the size of `ref` from row `start`. `mask` hides what is past the end."""
        return np.where(mask, np.roll(ref, -start, 0), other)

    @staticmethod
    def store(ref, start, value, mask):
        where = np.broadcast_to(mask, ref.shape)
        rows, columns = np.nonzero(where)
        ref[rows + start, columns] = value[where]


class WithPallas:
    xp = jnp
    cond, fori_loop, ds = staticmethod(lax.cond), staticmethod(lax.fori_loop), staticmethod(pl.ds)

    @staticmethod
    def dot(a, b, axes):
        wide = jnp.int32 if a.dtype == jnp.int8 else jnp.float32
        numbers = ((axes[:1], axes[1:]), ((), ()))
        return lax.dot_general(a, b, numbers, preferred_element_type=wide).astype(jnp.float32)

    @staticmethod
    def add_at(x, indices, updates):
        return x.at[indices].add(updates)

    @staticmethod
    def load(ref, start, mask, other):
        return plgpu.load(ref.at[pl.ds(start, ref.shape[0]), :], mask=mask, other=other)

    @staticmethod
    def store(ref, start, value, mask):
        plgpu.store(ref.at[pl.ds(start, ref.shape[0]), :], value, mask=mask)


class Writer:
    """Computes a new value from earlier ones. Every choice comes from the seed, none from data."""

    def __init__(self, seed, tools, values, scalars, scratch, depth=0):
        self.random, self.tools, self.xp = Random(seed), tools, tools.xp
        self.values, self.scalars, self.scratch, self.depth = values, scalars, scratch, depth

    def run(self, steps, shape):
        kinds = ["arithmetic", "arithmetic", "select", "reduce", "matmul", "rearrange", "integers"]
        kinds += ["chained_matmuls", "through_scratch", "three_axes", "broadcast", "masked"]
        kinds += ["bitwise", "shift", "float8", "sort", "gather", "scatter", "trigonometry"]
        if self.depth < 2:
            kinds += ["branch", "loop"] * 2
        for _ in range(steps):
            x = getattr(self, self.random.choice(kinds))(self.values[-1]).astype(np.float32)
            self.values.append(x - 16 * self.xp.floor((x + 8) / 16))
        return self.fit(self.values[-1], shape)

    def fit(self, x, shape):
        """Cuts or repeats `x` to a shape."""
        for axis, size in enumerate(shape):
            if x.shape[axis] < size:
                copies = -(-size // x.shape[axis])
                x = self.xp.concatenate([x] * min(copies, 3), axis)
                missing = [(0, max(size - x.shape[axis], 0) * (axis == a)) for a in (0, 1)]
                x = self.xp.pad(x, missing, constant_values=1)
            start = self.random.choice([0, self.random.randint(0, x.shape[axis] - size)])
            x = x[start : start + size] if axis == 0 else x[:, start : start + size]
        return x

    def other(self, shape):
        return self.fit(self.random.choice(self.values), shape)

    def whole(self, shape):
        """An earlier value as int32, from which a cast to any integer type is defined."""
        return self.other(shape).astype(np.int32)

    def operand(self, shape, dtype):
        """A whole tile, a row, a column or a scalar."""
        kind = self.random.randrange(7)
        if kind > 4:
            scalar = self.random.choice(self.scalars) if kind == 5 else self.random.randint(-3, 3)
            return self.xp.asarray(scalar).astype(dtype)
        shape = [shape, shape, (1, shape[1]), (shape[0], 1), (1, 1)][kind]
        return self.other(shape).astype(dtype)

    def arithmetic(self, x):
        dtype = self.random.choice([*FLOATS, np.int32])
        name = self.random.choice(["add", "subtract", "multiply", "maximum", "minimum"])
        pair = [x.astype(dtype), self.operand(x.shape, dtype)]
        return getattr(self.xp, name)(*self.random.sample(pair, 2))

    def mask(self, shape):
        dtype = self.random.choice([*FLOATS, np.int32])
        name = self.random.choice(["less", "less_equal", "equal", "not_equal", "greater"])
        return getattr(self.xp, name)(self.operand(shape, dtype), self.operand(shape, dtype))

    def select(self, x):
        dtype, mask = self.random.choice([*FLOATS, np.int32, np.int8]), self.mask(x.shape)
        if self.random.random() < 0.4:
            name = self.random.choice(["logical_and", "logical_or", "logical_xor"])
            mask = getattr(self.xp, name)(~mask, self.mask(x.shape))
        pair = [x.astype(dtype), self.operand(x.shape, dtype)]
        return self.xp.where(mask, *self.random.sample(pair, 2))

    def reduce(self, x):
        name, axis = self.random.choice(["sum", "max", "min"]), self.random.choice([0, 1, None])
        return x + getattr(self.xp, name)(x, axis=axis, keepdims=axis is not None)

    def matmul(self, x):
        dtype = self.random.choice([*FLOATS, np.int8])
        axes = self.random.randrange(2), self.random.randrange(2)
        shape = [self.random.choice(SIZES)] * 2
        shape[axes[1]] = x.shape[axes[0]]
        return self.tools.dot(x.astype(dtype), self.other(shape).astype(dtype), axes)

    def chained_matmuls(self, x):
        dtype, width = self.random.choice(FLOATS), self.random.choice(SIZES)
        x = x.astype(dtype)
        first = self.tools.dot(x, self.other((x.shape[1], width)).astype(dtype), (1, 0))
        signs = self.xp.clip(self.other((width, x.shape[1])), -1, 1).astype(dtype)
        square = self.other((len(x), len(x))).astype(dtype)
        return self.tools.dot(first.astype(dtype), signs, (1, 0)) + self.tools.dot(
            square, x, (0, 0)
        )

    def rearrange(self, x):
        kind, axis = self.random.randrange(4), self.random.randrange(2)
        x = x.astype(np.int32).astype(self.random.choice([*FLOATS, *INTEGERS]))
        if kind == 0:
            return x.T
        if kind == 1:
            shape = list(x.shape)
            shape[axis] = self.random.choice(SIZES[:9])
            return self.xp.concatenate([self.whole(shape).astype(x.dtype), x], axis)
        if kind == 2:
            return x.reshape(x.shape[::-1])
        return self.fit(x, (self.random.choice(SIZES), self.random.choice(SIZES)))

    def integers(self, x):
        rows, columns = self.xp.arange(x.shape[0])[:, None], self.xp.arange(x.shape[1])
        pattern = (rows ^ columns) % 5 - (rows >> 1) // 3
        return self.xp.where(rows <= columns + self.scalars[0], x, pattern.astype(np.float32))

    def scrambled(self, x, dtype):
        """Spreads small numbers over all the bits of an integer type."""
        factor = np.int32(self.random.randrange(-(2**31), 2**31))
        return self.xp.multiply(x.astype(np.int32), factor).astype(dtype)

    def hashed(self, x):
        """A small number that depends on every bit of an integer."""
        return (x.astype(np.int32) * np.int32(0x61C88647)) >> 28

    def bitwise(self, x):
        dtype = self.random.choice(INTEGERS)
        names = ["bitwise_and", "bitwise_or", "bitwise_xor"] * 2
        names += ["add", "subtract", "multiply", "maximum", "minimum", "less"]
        pair = [self.scrambled(y, dtype) for y in (x, self.operand(x.shape, np.int32))]
        y = getattr(self.xp, self.random.choice(names))(*self.random.sample(pair, 2))
        name = self.random.choice(["asarray", "asarray", "invert", "bitwise_count"])
        return self.hashed(getattr(self.xp, name)(y.astype(dtype)))

    def shift(self, x):
        dtype = self.random.choice(INTEGERS)
        width = np.iinfo(dtype).bits
        distance = (self.operand(x.shape, np.int32) * 3) & (width - 1)
        if self.random.random() < 0.5:
            distance = np.int32(self.random.randrange(width))
        name = self.random.choice(["left_shift", "right_shift"])
        return self.hashed(getattr(self.xp, name)(self.scrambled(x, dtype), distance.astype(dtype)))

    def float8(self, x):
        scale = self.random.choice([1.375, 23.0, 2.0**-9])  # which round, or become subnormal
        rounded = (x * scale).astype(self.random.choice(FLOAT8)).astype(np.float32)
        return rounded * (512 if scale < 1 else 8)

    def sort(self, x):
        x = x.astype(self.random.choice([np.float32, np.float16, np.int32]))
        function = getattr(self.xp, self.random.choice(["sort", "argsort"]))
        return function(x, axis=self.random.choice([0, 1, 1]), stable=True)

    def indices(self, shape, size):
        """Positions below `size` that depend on the data, with repeats."""
        return ((self.whole(shape) + 8) * size) >> 4

    def gather(self, x):
        axis = self.random.choice([0, 1, 1])
        shape = list(x.shape)
        shape[axis] = self.random.choice(SIZES[:10])
        x = x.astype(self.random.choice([*FLOATS, np.int32, np.int16, np.int8]))
        return self.xp.take_along_axis(x, self.indices(shape, x.shape[axis]), axis)

    def scatter(self, x):
        dtype = self.random.choice([np.float32, np.int32])
        count = self.random.choice(SIZES[:8])
        rows = self.indices((1, count), x.shape[0])[0]
        if self.random.random() < 0.5:
            indices, updates = rows, self.other((count, x.shape[1]))
        else:
            indices = rows, self.indices((1, count), x.shape[1])[0]
            updates = self.other((1, count))[0]
        return self.tools.add_at(x.astype(dtype), indices, updates.astype(dtype))

    def trigonometry(self, x):
        """Rounds to a whole number. No result here is close enough to a step to matter."""
        function = getattr(self.xp, self.random.choice(["sin", "cos", "arctan"]))
        return self.xp.floor(function(x * self.random.choice([1.0, 1000.0, 2.0**40])) * 5 + 0.375)

    def broadcast(self, x):
        """Combines operands of up to three axes, each of which may lack some."""
        shape = self.random.choice(SIZES[:3]), *x.shape

        def operand():
            layers, *rest = (self.random.choice([1, size]) for size in shape)
            stacked = self.xp.stack([self.other(rest) for _ in range(layers)])
            return stacked[0] if layers == 1 and self.random.random() < 0.5 else stacked

        combined = self.xp.where(operand() > 0, operand(), x * operand())
        return self.xp.broadcast_to(combined, shape).sum(0)

    def masked(self, x):
        """Stores and loads through a window whose last rows, masked off, are past the end."""
        shape = rows, columns = self.scratch.shape

        def window():
            start = self.random.choice(self.scalars) % 3
            mask = self.xp.arange(rows)[:, None] + start < rows
            if self.random.random() < 0.6:
                mask = mask & (self.other(self.random.choice([shape, (1, columns), (rows, 1)])) < 3)
            return start, mask

        start, mask = window()
        self.tools.store(self.scratch, start, self.fit(x, shape), mask)
        return self.tools.load(self.scratch, *window(), self.random.choice([0.0, 5.0]))

    def three_axes(self, x):
        stacked = self.xp.stack([self.fit(x, (4, 9)), self.other((4, 9)), self.other((4, 9))])
        moved = stacked.transpose(self.random.sample(range(3), 3))
        return moved.sum(self.random.randrange(3))

    def through_scratch(self, x):
        rows, columns = self.scratch.shape
        self.scratch[self.tools.ds(self.scalars[0] % 3, rows - 2), :] = self.fit(
            x, (rows - 2, columns)
        )
        return self.scratch[...] + 0

    def nested(self, seed, first, extra_scalars=()):
        scalars = [*extra_scalars, *self.scalars]
        writer = Writer(
            seed, self.tools, [*self.values, first], scalars, self.scratch, self.depth + 1
        )
        return writer.run(2, first.shape)

    def branch(self, x):
        condition = self.random.choice(self.scalars) % 2 == 0
        yes, no = self.random.random(), self.random.random()
        return self.tools.cond(condition, lambda: self.nested(yes, x), lambda: self.nested(no, x))

    def loop(self, x):
        count, seed = (
            self.random.choice([2, 5, self.random.choice(self.scalars) % 6]),
            self.random.random(),
        )
        return self.tools.fori_loop(0, count, lambda i, carry: self.nested(seed, carry, [i]), x)


@dataclass
class RandomKernel:
    """Its grid is (row blocks, column blocks, steps). Each step adds to the same output block."""

    seed: int

    def __post_init__(self):
        random, data = Random(self.seed), np.random.default_rng(self.seed)
        self.block = random.choice(SIZES), random.choice(SIZES)
        self.grid = (
            random.choice([1, 2, 3, 4]),
            random.choice([1, 2, 4]),
            random.choice([1, 1, 2, 7]),
        )
        self.shape = tuple(
            size * count - random.choice([0, random.randrange(size)])
            for size, count in zip(self.block, self.grid, strict=False)
        )
        self.steps = random.randint(1, 6)
        self.table = data.integers(0, 2, 10, np.int32)
        dtype = random.choice([*FLOATS, *FLOATS, *INTEGERS, *FLOAT8])
        lowest = 0 if np.dtype(dtype).kind == "u" else -8
        self.x = data.integers(lowest, 8, (2, *self.shape)).astype(dtype)
        self.scratch_shape = random.choice(SIZES[2:]), random.choice(SIZES)
        self.buffers = random.choice([1, 2, 2, 3])
        # With few groups, steps are paired and interleaved. With few flags, ids run out.
        changes = {
            "groups": random.choice([1, 1, 2, 20]),
            "pipe_flags": random.choice([2, 4, 8, 8]),
        }
        self.chip = extend_chip("random", "910B3", changes)

    def body(self, tools, i, j, step, table, x, out, scratch):
        xp, (rows, columns) = tools.xp, self.block

        def clear():
            out[...], scratch[...] = (
                xp.zeros(out.shape, out.dtype),
                xp.ones(scratch.shape, out.dtype),
            )

        tools.cond(step == 0, clear, lambda: None)
        inside = xp.arange(rows)[:, None] + i * rows < self.shape[0]
        inside = inside & (xp.arange(columns)[None] + j * columns < self.shape[1])
        first = xp.where(inside, x[...].astype(np.float32), 0)
        scalars = Random(self.seed).sample([i, j, step, table[i + step]], 4)
        out[...] += Writer(self.seed, tools, [first], scalars, scratch).run(self.steps, self.block)

    def with_pallas(self, table, x, *, interpret=False):
        return pl.pallas_call(
            lambda *refs: self.body(WithPallas, *map(pl.program_id, range(3)), *refs),
            out_shape=jax.ShapeDtypeStruct(self.shape, np.float32),
            grid_spec=pltpu.PrefetchScalarGridSpec(
                num_scalar_prefetch=1,
                grid=self.grid,
                in_specs=[
                    pl.BlockSpec(
                        (None, *self.block),
                        lambda i, j, s, t: (t[s], i, j),
                        pipeline_mode=pl.Buffered(self.buffers),
                    )
                ],
                out_specs=pl.BlockSpec(self.block, lambda i, j, s, t: (i, j)),
                scratch_shapes=[pltpu.VMEM(self.scratch_shape, np.float32)],
            ),
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=("parallel", "parallel", "arbitrary")
            ),
            interpret=interpret,
        )(table, x)

    def with_numpy(self):
        (rows, columns), (height, width) = self.block, self.shape
        x = np.full((2, rows * self.grid[0], columns * self.grid[1]), np.nan, np.float32)
        x[:, :height, :width] = self.x
        out, scratch = np.empty_like(x[0]), np.empty(self.scratch_shape, np.float32)
        for i, j, step in product(*map(range, self.grid)):
            block = np.s_[i * rows : (i + 1) * rows, j * columns : (j + 1) * columns]
            self.body(
                WithNumPy, i, j, step, self.table, x[self.table[step]][block], out[block], scratch
            )
        return out[:height, :width]
