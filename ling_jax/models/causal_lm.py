"""The decoder-only language model that every family builds from its own layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

import ascend_xla_backend as ascend
from ling_jax.errors import LingError
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sequence_parallel import join_tokens, split_rows, split_tokens
from ling_jax.models.config import ModelConfig
from ling_jax.modules.base import ImageEncoder, Module, StatefulModule, Stream, traced_once
from ling_jax.modules.basic import Embedding, Linear, RMSNorm
from ling_jax.modules.cache import (
    Caches,
    CacheSize,
    CacheSpecs,
    cache_shapes,
    empty_local_caches,
)
from ling_jax.modules.parameters import State, weight_specs
from ling_jax.modules.step import Patches, Step, dense_step
from sharding.spmd import partition

Layer = StatefulModule[Any]


class CausalLM(Module):
    """An embedding, a stack of layers, a final norm and an output head.

    `__call__`, `hidden_states`, `logits` and `mtp_hidden_states` take whole [batch, time] arrays,
    keep no cache, and work under any layout. On the xla backend they are differentiable. They are
    built on `forward`, `head` and `draft`, which the engine runs on each rank with ragged batches.

    Args:
        layers: Each advances a `Stream`, as `DecoderLayer` does.
        mtp: A multi-token prediction layer, if `config.num_nextn_predict_layers` is 1.
        norm: The class of the final norm.

    Attributes:
        assets_folder: Where the model's tokenizer and its like are, for `save_model` to copy.
        vision: The vision tower. A subclass sets it if `config.takes_images`.
    """

    assets_folder: Path | None = None

    def __init__(
        self,
        config: ModelConfig,
        layers: Sequence[Layer],
        *,
        mtp: Layer | None = None,
        norm: type[RMSNorm] = RMSNorm,
        rngs: nnx.Rngs,
    ) -> None:
        self.config = config
        vocab, hidden, is_tied = config.vocab_size, config.hidden_size, config.tie_word_embeddings
        self.embed_tokens = Embedding(vocab, hidden, is_tied=is_tied, rngs=rngs)
        self.layers = nnx.List(layers)
        self.mtp = mtp
        self.vision: ImageEncoder | None = nnx.data(None)
        self.norm = norm(hidden, epsilon=config.rms_norm_eps, rngs=rngs)
        self.lm_head = (
            None if is_tied else Linear(hidden, vocab, axes=("embed", "vocab"), rngs=rngs)
        )

    def __call__(self, token_ids: ArrayLike) -> Array:
        """Maps token ids [batch, time] to float32 logits [batch, time, vocab]."""
        return self.logits(self.hidden_states(token_ids))

    def hidden_states(self, token_ids: ArrayLike) -> Array:
        """Maps token ids [batch, time] to the final norm's output [batch, time, hidden]."""
        return self._on_whole_batch(_hidden_states, self._checked_ids(token_ids))

    def logits(self, hidden: Array) -> Array:
        """Applies the output head to hidden states [batch, ..., hidden]."""
        return self._on_whole_batch(_logits, hidden)

    def mtp_hidden_states(self, hidden: Array, next_token_ids: ArrayLike) -> Array:
        """Runs the MTP layer on `hidden_states`, given the token that follows each of them.

        The `logits` of the result predict the token after that.
        """
        return self._on_whole_batch(_mtp_hidden_states, hidden, self._checked_ids(next_token_ids))

    def forward(self, step: Step, caches: Caches) -> tuple[Array, Caches]:
        """Returns the final hidden states [tokens, hidden], and the caches after the step."""
        piece = self._own_piece(step)
        stream = Stream(self._embed(piece))
        constrain = partial(
            self.partitioning.constrain, axis=None, split_tokens=not step.rows.is_decode
        )
        updated = list(caches)
        for index, layer in enumerate(self.layers):
            stream = jax.tree.map(constrain, stream)
            with jax.named_scope(f"layer_{index}"):
                stream, updated[index] = traced_once(layer.advance, stream, piece, caches[index])
        return self._join(self.norm(self.read_out(stream)), piece, step), tuple(updated)

    def read_out(self, stream: Stream) -> Array:
        """Returns what the final norm takes from the last layer's stream."""
        return stream.hidden

    @jax.named_scope("head")
    def head(self, hidden: Array) -> Array:
        """Maps [tokens, hidden] to float32 logits [tokens, vocab]."""
        own = self.lm_head(hidden) if self.lm_head else self.embed_tokens.attend(hidden)
        return self.partitioning.group("vocab").all_gather(own, axis=1)

    def draft(self, hidden: Array, step: Step, caches: Caches) -> tuple[Array, Caches]:
        """Returns the MTP layer's hidden states. `step` holds the token after each of `hidden`."""
        if not self.mtp:
            raise LingError("This model has no MTP layer. Use its own logits.")
        piece = self._own_piece(step)
        own_hidden = split_tokens(self.partitioning.ranks, hidden, piece.rows)
        inputs = jnp.concatenate([self._embed(piece), own_hidden], axis=-1)
        drafted, cache = self.mtp.forward(inputs, piece, caches[-1])
        return self._join(drafted, piece, step), (*caches[:-1], cache)

    def encode_image(self, patches: Patches) -> Array:
        """Returns the features [tokens, hidden] that a step takes in place of embeddings."""
        if not self.vision:
            raise LingError("This model has no vision tower. Give it only text.")
        with jax.named_scope(self.vision.scope):
            return self.vision(patches)

    def commit(self, rows: Rows, caches: Caches) -> Caches:
        """Keeps the first `rows.lengths` tokens of the last speculative step."""
        committed = []
        for index, (layer, own) in enumerate(zip(self._stateful_layers, caches, strict=True)):
            with jax.named_scope(f"layer_{index}"):
                committed.append(layer.commit(rows, own))
        return tuple(committed)

    def cache_spec(self, drafts: int = 0) -> tuple[CacheSpecs, ...]:
        """Declares each layer's cache, the MTP layer's last."""
        return tuple(layer.cache_spec(drafts) for layer in self._stateful_layers)

    def cache_shapes(self, size: CacheSize) -> Caches:
        """Returns the caches' shapes and shardings over the whole mesh."""
        return cache_shapes(self.cache_spec(size.drafts), size, self.partitioning)

    def check(self) -> None:
        if self.partitioning.is_auto and self.backend != "xla":
            raise LingError(
                f"partitioner=auto leaves the step to XLA, which cannot split the {self.backend} "
                "backend's kernels. Use the xla backend, or partitioner=manual."
            )

    @property
    def _stateful_layers(self) -> list[Layer]:
        return [*self.layers, self.mtp] if self.mtp else list(self.layers)

    def _own_piece(self, step: Step) -> Step:
        """Returns the part of a step that this sequence-parallel rank computes."""
        layout = self.partitioning.ranks
        rows = split_rows(layout, step.rows, len(step.token_ids))
        return replace(step.map_tokens(lambda x: split_tokens(layout, x, rows)), rows=rows)

    def _join(self, x: Array, piece: Step, step: Step) -> Array:
        return join_tokens(self.partitioning.ranks, x, piece.rows, len(step.token_ids))

    def _embed(self, step: Step) -> Array:
        """Padding is zeros, and stays so through the layers. The cpu backend's products skip it."""
        is_real = step.rows.locate(len(step.token_ids)).is_real
        embedded = jnp.where(is_real[:, None], self.embed_tokens(step.token_ids), 0)
        if step.is_image is None or step.image_features is None:
            return embedded
        return jnp.where(step.is_image[:, None], step.image_features, embedded)

    def _checked_ids(self, token_ids: ArrayLike) -> Array:
        """Checks what can be read: under a JAX transformation, the ids have no values yet."""
        is_traced = isinstance(token_ids, jax.core.Tracer)
        try:
            ids: Any = token_ids if is_traced else np.asarray(token_ids)
        except ValueError:
            raise LingError(
                "The rows of token ids differ in length. Pad them on the right."
            ) from None
        if ids.ndim != 2 or not ids.size or ids.dtype.kind not in "iu":
            raise LingError(
                f"The token ids are {ids.dtype}{list(ids.shape)}. Give integers [batch, time], "
                "with at least one token."
            )
        if not is_traced and (ids.min() < 0 or ids.max() >= self.config.vocab_size):
            raise LingError(f"Token ids must be from 0 to {self.config.vocab_size - 1}.")
        return jnp.asarray(ids, jnp.int32)

    def _on_whole_batch(self, method: Callable[..., Array], *arrays: Array) -> Array:
        run = _as_executable() if self.backend == "ascend" else _run_with_xla
        result: Array = run(method, *nnx.split(self), arrays)
        return result


def _run_partitioned(
    method: Callable[..., Array],
    graph: nnx.GraphDef[CausalLM],
    state: State,
    arrays: Sequence[Array],
) -> Array:
    """Runs `method(model, *arrays)` on every rank, with the batch dealt out among the replicas."""
    partitioning = nnx.merge(graph, state).partitioning
    weights, structure = jax.tree.flatten(state)

    def on_rank(
        weights: list[Array], no_caches: tuple[()], arrays: list[Array]
    ) -> tuple[Array, tuple[()]]:
        model = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        return method(model, *arrays), no_caches

    batch = len(arrays[0])
    padding = 0, -batch % partitioning.layout.dp
    padded = [jnp.pad(x, [padding] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
    run = partition(on_rank, partitioning, weight_specs(state, partitioning), ())
    result, _ = run(weights, (), padded)
    return result[:batch]


_run_with_xla = jax.jit(_run_partitioned, static_argnums=(0, 1))


@cache  # and not a constant, so that importing a model does not load the Ascend compiler
def _as_executable() -> "ascend.Jitted":
    return ascend.jit(_run_partitioned, static_argnums=(0, 1))


def _fresh_step(model: CausalLM, token_ids: Array) -> tuple[Step, Caches]:
    step, size = dense_step(token_ids, model.partitioning)
    return step, empty_local_caches(model.cache_spec(), size, model.partitioning, model.backend)


def _hidden_states(model: CausalLM, token_ids: Array) -> Array:
    hidden, _ = model.forward(*_fresh_step(model, token_ids))
    return hidden.reshape(*token_ids.shape, -1)


def _mtp_hidden_states(model: CausalLM, hidden: Array, next_token_ids: Array) -> Array:
    tokens = hidden.reshape(-1, hidden.shape[-1])
    drafted, _ = model.draft(tokens, *_fresh_step(model, next_token_ids))
    return drafted.reshape(hidden.shape)


def _logits(model: CausalLM, hidden: Array) -> Array:
    return model.head(hidden.reshape(-1, hidden.shape[-1])).reshape(*hidden.shape[:-1], -1)
