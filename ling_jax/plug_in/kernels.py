"""Compiles the plug-in's two functions, each once, for any batch up to a capacity."""

from dataclasses import dataclass, replace
from functools import partial

import jax.numpy as jnp
from flax import nnx
from jax import ShapeDtypeStruct as Shaped

import ascend_xla_backend as ascend
from ling_jax.errors import LingError
from ling_jax.kernels.delta_rule.packed.batch import PackedBatch
from ling_jax.kernels.delta_rule.packed.chunked import chunk_kda
from ling_jax.kernels.delta_rule.packed.recurrent import LINE, Slots, recurrent_kda
from ling_jax.kernels.delta_rule.schedule import CHUNKED, KdaSchedule, chunked_schedule
from ling_jax.models.abstract import abstract_model
from ling_jax.models.config import ModelConfig
from ling_jax.modules.kda import KDA

MAX_HEADS = 128
HEAD_DIMS = (16, 32, 64, 128)
_MIN_PART = 32  # value channels in a grid step, below which its matmuls get no faster


@dataclass(frozen=True)
class Capacity:
    """The largest call that is served. A smaller one takes only its own time and memory."""

    tokens: int = 2**17
    sequences: int = 1024
    columns: int = 32  # of ssm_state_indices: one, and the drafts
    pool_lines: int = 2**31 - 1  # 64 GiB


CAPACITY = Capacity()


@dataclass(frozen=True)
class KdaShape:
    """One rank's share of a KDA layer. `lower_bound` is the least log decay, if it has one."""

    heads: int
    head_dim: int = 128
    lower_bound: float | None = -5.0

    def __post_init__(self) -> None:
        if not 1 <= self.heads <= MAX_HEADS:
            raise LingError(f"A rank has {self.heads} heads. The plug-in takes 1 to {MAX_HEADS}.")
        if self.head_dim not in HEAD_DIMS:
            raise LingError(f"A head is {self.head_dim} wide. The plug-in takes {HEAD_DIMS}.")
        if self.lower_bound is not None and not self.lower_bound < 0:
            raise LingError(f"The gate's lower bound is {self.lower_bound}. It must be negative.")

    @classmethod
    def of(cls, config: ModelConfig, tp: int) -> "KdaShape":
        """Returns a rank's share of a model's KDA layers, under tensor parallelism."""
        modules = (module for _, module in nnx.iter_modules(abstract_model(config)))
        layer = next((module for module in modules if isinstance(module, KDA)), None)
        if layer is None:
            raise LingError(f"This {config.family} model has no KDA layer to replace.")
        if layer.num_heads % tp:
            raise LingError(f"tp={tp} does not divide {layer.num_heads} KDA heads. Choose another.")
        return cls(layer.num_heads // tp, layer.head_dim, layer.lower_bound)


def schedule_for(shape: KdaShape, chip: ascend.Chip) -> KdaSchedule:
    """Splits the values until one sequence fills the vector cores.

    If no schedule covers the gate, the default is compiled, and calls with that gate are declined.
    """
    splits = (n for n in (4, 2) if shape.head_dim // n >= _MIN_PART)
    split = next((n for n in splits if n * shape.heads <= 2 * chip.groups), 1)
    exact = chunked_schedule(shape.lower_bound) or CHUNKED[0]
    return replace(exact, form="staged", value_split=split)


def compile_functions(
    shape: KdaShape, chip: ascend.Chip
) -> tuple[ascend.Executable, ascend.Executable]:
    """Returns the chunked and the recurrent function, which the template's launches.py calls."""

    def integers(*sizes: int) -> Shaped:
        return Shaped(sizes, jnp.int32)

    channels = CAPACITY.tokens, shape.heads * shape.head_dim
    batch = PackedBatch(
        sequences=integers(),
        tokens=integers(),
        cu_seqlens=integers(CAPACITY.sequences + 1),
        settings=Shaped((2,), jnp.float32),
        q=Shaped(channels, jnp.bfloat16),
        k=Shaped(channels, jnp.bfloat16),
        v=Shaped(channels, jnp.bfloat16),
        g=Shaped(channels, jnp.float32),
        beta=Shaped((CAPACITY.tokens, shape.heads), jnp.float32),
    )
    states = Shaped((CAPACITY.sequences, shape.heads, *[shape.head_dim] * 2), jnp.float32)
    slots = Slots(
        layout=integers(3),
        indices=integers(CAPACITY.sequences * CAPACITY.columns),
        accepted=integers(CAPACITY.sequences),
    )
    pool = Shaped((CAPACITY.pool_lines, LINE), jnp.float32)
    chunked = ascend.jit(partial(chunk_kda, schedule=schedule_for(shape, chip)), target=chip)
    recurrent = ascend.jit(recurrent_kda, target=chip, donate_argnames="pool")
    return chunked.compile(batch, integers(), states), recurrent.compile(batch, slots, pool)
