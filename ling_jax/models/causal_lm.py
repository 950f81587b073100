"""The decoder-only language model that every family builds from its own layers."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

import ascend_xla_backend as ascend
from ling_jax.errors import LingError
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sequence_parallel import join_tokens, split_rows, split_tokens
from ling_jax.models.config import ModelConfig
from ling_jax.modules.base import (
    ImageEncoder,
    Module,
    StatefulModule,
    Stream,
    configure,
    traced_once,
)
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
from sharding.pipeline import move
from sharding.spmd import partition

Layer = StatefulModule[Any]


class CausalLM(Module):
    """An embedding, a stack of layers, a final norm and an output head.

    `__call__`, `hidden_states`, `logits` and `mtp_hidden_states` take whole [batch, time] arrays,
    keep no cache, and work under any layout. On the xla backend they are differentiable. They are
    built on `forward`, `head` and `draft`, which the engine runs on each rank with ragged batches.

    Under pipeline parallelism, each parameter lies on the devices of one stage. Only the models
    that `stage` returns can then take ragged batches.

    Args:
        layers: Each advances a `Stream`, as `DecoderLayer` does.
        mtp: A multi-token prediction layer, if `config.num_nextn_predict_layers` is 1.
        norm: The class of the final norm.

    Attributes:
        assets_folder: Where the model's tokenizer and its like are, for `save_model` to copy.
        vision: The vision tower. A subclass sets it if `config.takes_images`.
        first_layer: In a pipeline stage, the number that its first layer has in the whole model.
    """

    assets_folder: Path | None = None
    first_layer: int = 0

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
        ids = self._checked_ids(token_ids)
        incoming: tuple[Stream, ...] = ()
        for stage in range(self._last_stage):
            incoming = (self._on_whole_batch(stage, _outgoing_stream, ids, *incoming),)
        hidden: Array = self._on_whole_batch(self._last_stage, _hidden_states, ids, *incoming)
        return hidden

    def logits(self, hidden: Array) -> Array:
        """Applies the output head to hidden states [batch, ..., hidden]."""
        logits: Array = self._on_whole_batch(self._last_stage, _logits, hidden)
        return logits

    def mtp_hidden_states(self, hidden: Array, next_token_ids: ArrayLike) -> Array:
        """Runs the MTP layer on `hidden_states`, given the token that follows each of them.

        The `logits` of the result predict the token after that.
        """
        ids = self._checked_ids(next_token_ids)
        drafted: Array = self._on_whole_batch(self._last_stage, _mtp_hidden_states, hidden, ids)
        return drafted

    def forward(
        self, step: Step, caches: Caches, incoming: Stream | None = None
    ) -> tuple[Array, Caches]:
        """Returns the final hidden states [tokens, hidden], and the caches after the step.

        The last of several stages starts from the `incoming` stream, and not from embeddings.
        """
        piece = self._own_piece(step)
        stream, caches = self._run_layers(piece, caches, incoming)
        return self._join(self.norm(self.read_out(stream)), piece, step), caches

    def advance(
        self, step: Step, caches: Caches, incoming: Stream | None = None
    ) -> tuple[Stream, Caches]:
        """Runs as any pipeline stage but the last, and returns the stream for the next."""
        piece = self._own_piece(step)
        stream, caches = self._run_layers(piece, caches, incoming)
        return jax.tree.map(lambda x: self._join(x, piece, step), stream), caches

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
        layers = zip(self._stateful_layers, caches, strict=True)
        for index, (layer, own) in enumerate(layers, self.first_layer):
            with jax.named_scope(f"layer_{index}"):
                committed.append(layer.commit(rows, own))
        return tuple(committed)

    def cache_spec(self, drafts: int = 0) -> tuple[CacheSpecs, ...]:
        """Declares each layer's cache, the MTP layer's last."""
        return tuple(layer.cache_spec(drafts) for layer in self._stateful_layers)

    def cache_shapes(self, size: CacheSize) -> Caches:
        """Returns the caches' shapes and shardings over the whole mesh."""
        return tuple(chain.from_iterable(self.cache_shapes_by_stage(size)))

    def cache_shapes_by_stage(self, size: CacheSize) -> list[Caches]:
        """Returns the part of `cache_shapes` that each pipeline stage holds."""
        specs = self.cache_spec(size.drafts)
        bounds = [layers.start for layers in self._stage_layers] + [len(specs)]
        return [
            cache_shapes(specs[start:end], size, stage)
            for stage, (start, end) in zip(self.partitioning.stages, pairwise(bounds), strict=True)
        ]

    def stages_of(self, path: Sequence[str]) -> tuple[int, ...]:
        """Returns the pipeline stages that use an attribute. The first is where the model has it.

        All that is not a layer, the embedding or the vision tower belongs to the last stage.
        """
        last = self._last_stage
        if path[0] == "layers":
            return tuple(n for n, own in enumerate(self._stage_layers) if int(path[1]) in own)
        if path[0] == "embed_tokens" and last and (self.mtp or not self.lm_head):
            return 0, last
        return (0,) if path[0] in ("embed_tokens", "vision") else (last,)

    def stage(self, number: int) -> "CausalLM":
        """Returns the part of the model that a pipeline stage runs, with None for the rest.

        It shares this model's parameters. Only an embedding that two stages use is copied.
        """
        if not self._last_stage:
            return self
        part = nnx.clone(self, variables=False)
        for name, value in list(vars(part).items()):
            is_part = isinstance(value, nnx.Module | nnx.Variable) and name != "layers"
            if is_part and number not in self.stages_of([name]):
                setattr(part, name, None)
        layers = self._stage_layers[number]
        part.layers = nnx.List([part.layers[index] for index in layers])
        part.first_layer = layers.start
        if number and part.embed_tokens:
            part.embed_tokens = self._embedding_on(number)
        configure(part, self.backend, self.dtype, self.partitioning.stages[number])
        return part

    def check(self) -> None:
        if self.partitioning.is_auto and self.backend != "xla":
            raise LingError(
                f"partitioner=auto leaves the step to XLA, which cannot split the {self.backend} "
                "backend's kernels. Use the xla backend, or partitioner=manual."
            )
        if len(self._stage_layers) > 1:
            self._check_pipeline()

    def _check_pipeline(self) -> None:
        if type(self).forward is not CausalLM.forward:
            raise LingError(
                f"{type(self).__name__} has a `forward` of its own, which cannot be cut into "
                "pipeline stages. Leave out pp."
            )
        pp = self.partitioning.layout.pp
        has_devices = isinstance(self.partitioning.mesh, Mesh)
        if has_devices and self.backend == "ascend" and pp % jax.process_count():
            raise LingError(
                "On the ascend backend, each pipeline stage must lie in one process. Use a number "
                f"of processes that divides pp={pp}."
            )

    @property
    def _stateful_layers(self) -> list[Layer]:
        return [*self.layers, self.mtp] if self.mtp else list(self.layers)

    @property
    def _stage_layers(self) -> list[range]:
        return self.partitioning.layout.stage_layers(len(self.layers))

    @property
    def _last_stage(self) -> int:
        return self.partitioning.layout.pp - 1

    def _embedding_on(self, stage: int) -> Embedding:
        """Copies the embedding from the first stage's devices to another's."""
        embedding = nnx.clone(self.embed_tokens)
        table = embedding.weight.get_value()
        stages = self.partitioning.stages
        source, target = (
            stages[n].sharding(embedding.weight.axes, table.shape) for n in (0, stage)
        )
        embedding.weight.set_value(jax.tree.map(lambda x: move(x, source, target), table))
        return embedding

    def _run_layers(
        self, piece: Step, caches: Caches, incoming: Stream | None
    ) -> tuple[Stream, Caches]:
        split = partial(split_tokens, self.partitioning.ranks, rows=piece.rows)
        stream = jax.tree.map(split, incoming) if incoming else Stream(self._embed(piece))
        constrain = partial(
            self.partitioning.constrain, axis=None, split_tokens=not piece.rows.is_decode
        )
        updated = list(caches)
        for index, layer in enumerate(self.layers):
            stream = jax.tree.map(constrain, stream)
            with jax.named_scope(f"layer_{self.first_layer + index}"):
                stream, updated[index] = traced_once(layer.advance, stream, piece, caches[index])
        return stream, tuple(updated)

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

    def _on_whole_batch(self, stage: int, method: Callable[..., Any], *arrays: Any) -> Any:
        """Runs `method(model, *arrays)` on a pipeline stage. The arrays may come in pytrees."""
        if self._last_stage:
            _check_stages_can_be_called()
            arrays = jax.device_put(arrays, self.partitioning.stages[stage].sharding([], []))
        run = _as_executable() if self.backend == "ascend" else _run_with_xla
        return run(method, *nnx.split(self.stage(stage)), arrays)


def _check_stages_can_be_called() -> None:
    if isinstance(jnp.zeros(()), jax.core.Tracer):
        raise LingError(
            "A model with pipeline stages cannot be called under jit, since each stage is compiled "
            "for its own devices. Call it directly or under nnx.grad, or leave out pp."
        )
    if jax.process_count() > 1:
        raise LingError(
            "A model whose pipeline stages are in several processes cannot be called on whole "
            "arrays. Use LLM, or leave out pp."
        )


def _run_partitioned(
    method: Callable[..., Any], graph: nnx.GraphDef[CausalLM], state: State, arrays: Sequence[Any]
) -> Any:
    """Runs `method(model, *arrays)` on every rank, with the batch dealt out among the replicas."""
    partitioning = nnx.merge(graph, state).partitioning
    weights, structure = jax.tree.flatten(state)

    def on_rank(
        weights: list[Array], no_caches: tuple[()], arrays: Sequence[Any]
    ) -> tuple[Any, tuple[()]]:
        model = nnx.merge(graph, jax.tree.unflatten(structure, weights))
        return method(model, *arrays), no_caches

    batch = len(arrays[0])
    padding = 0, -batch % partitioning.layout.dp
    padded = jax.tree.map(lambda x: jnp.pad(x, [padding] + [(0, 0)] * (x.ndim - 1)), arrays)
    run = partition(on_rank, partitioning, weight_specs(state, partitioning), ())
    result, _ = run(weights, (), padded)
    return jax.tree.map(lambda x: x[:batch], result)


_run_with_xla = jax.jit(_run_partitioned, static_argnums=(0, 1))


@cache  # and not a constant, so that importing a model does not load the Ascend compiler
def _as_executable() -> "ascend.Jitted":
    return ascend.jit(_run_partitioned, static_argnums=(0, 1))


def _fresh_step(model: CausalLM, token_ids: Array) -> tuple[Step, Caches]:
    step, size = dense_step(token_ids, model.partitioning)
    return step, empty_local_caches(model.cache_spec(), size, model.partitioning, model.backend)


def _as_tokens(incoming: tuple[Stream, ...]) -> tuple[Stream, ...]:
    """Maps the arrays of any incoming stream from [batch, time, hidden] to [tokens, hidden]."""
    return tuple(jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), incoming))


def _outgoing_stream(model: CausalLM, token_ids: Array, *incoming: Stream) -> Stream:
    stream, _ = model.advance(*_fresh_step(model, token_ids), *_as_tokens(incoming))
    return cast(Stream, jax.tree.map(lambda x: x.reshape(*token_ids.shape, -1), stream))


def _hidden_states(model: CausalLM, token_ids: Array, *incoming: Stream) -> Array:
    hidden, _ = model.forward(*_fresh_step(model, token_ids), *_as_tokens(incoming))
    return hidden.reshape(*token_ids.shape, -1)


def _mtp_hidden_states(model: CausalLM, hidden: Array, next_token_ids: Array) -> Array:
    tokens = hidden.reshape(-1, hidden.shape[-1])
    drafted, _ = model.draft(tokens, *_fresh_step(model, next_token_ids))
    return drafted.reshape(hidden.shape)


def _logits(model: CausalLM, hidden: Array) -> Array:
    return model.head(hidden.reshape(-1, hidden.shape[-1])).reshape(*hidden.shape[:-1], -1)
