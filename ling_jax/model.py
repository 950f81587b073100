"""The Ling-3.0 layer stack. One forward function serves prefill, decode and training."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ling_jax.config import Config
from ling_jax.kernels.operations import Operations
from ling_jax.kernels.rows import Rows
from ling_jax.modules.basic import Embedding, Linear, RMSNorm
from ling_jax.modules.layer import Layer
from ling_jax.modules.mtp import MTP
from ling_jax.modules.step import CacheSize, KdaCache, LayerCache, Step
from sharding.layout import Extent

Caches = tuple[LayerCache, ...]  # one for each layer, the MTP layer's last


@partial(jax.jit, static_argnums=0)  # so that layers of a kind share one trace and lowering
def _apply(graph: nnx.GraphDef[Layer], state: nnx.State[Any, Any], *arguments: Any) -> Any:
    return nnx.merge(graph, state)(*arguments)


class Ling(nnx.Module):
    """Building one allocates nothing: its parameters are shapes until a loader fills them in."""

    def __init__(self, config: Config, ops: Operations) -> None:
        self.config, self.ops = config, ops
        embed = ("embed", config.hidden_size)
        self.word_embeddings = Embedding(ops, config.vocab_size, config.hidden_size)
        layers = [
            Layer(config, ops, index, mla, dense=index < config.first_k_dense_replace)
            for index, mla in enumerate(config.mla_layers)
        ]
        if config.num_nextn_predict_layers:
            layers.append(MTP(config, ops))
        self.layers = nnx.List(layers)
        self.norm = RMSNorm(embed, config.rms_norm_eps)
        if not config.tie_word_embeddings:
            self.lm_head = Linear(ops, embed, ("vocab", config.vocab_size))

    def __call__(self, step: Step, caches: Caches) -> tuple[Array, Caches]:
        """The final hidden states [tokens, embed], and the caches after the step."""
        own, updated = self._own_piece(step), list(caches)
        h = self._embed(own)
        for index in range(self.config.num_hidden_layers):
            h, updated[index] = _apply(*nnx.split(self.layers[index]), h, own, caches[index])
        return self.ops.join_tokens(self.norm(h), own.rows, len(step.token_ids)), tuple(updated)

    def commit(self, rows: Rows, caches: Caches) -> Caches:
        """Keeps the first `rows.lengths` tokens of the last tentative step, and drops the rest.

        Latents need nothing: those past a row's end are never read, and will be written over.
        """
        return tuple(
            layer.attention.commit(rows, cache) if isinstance(cache, KdaCache) else cache
            for layer, cache in zip(self.layers, caches, strict=True)
        )

    def draft(self, hidden: Array, step: Step, caches: Caches) -> tuple[Array, Caches]:
        """The MTP layer's hidden states. `step` holds the token that follows each of `hidden`."""
        mtp = self.layers[self.config.num_hidden_layers]
        assert isinstance(mtp, MTP)
        own = self._own_piece(step)
        embedded, piece = self._embed(own), self.ops.split_tokens(hidden, own.rows)
        drafted, cache = mtp.draft(embedded, piece, own, caches[-1])
        return self.ops.join_tokens(drafted, own.rows, len(hidden)), (*caches[:-1], cache)

    def _own_piece(self, step: Step) -> Step:
        rows = self.ops.split_rows(step.rows, len(step.token_ids))
        return replace(step, token_ids=self.ops.split_tokens(step.token_ids, rows), rows=rows)

    def _embed(self, step: Step) -> Array:
        """Padding is zeros, and stays so through the layers. The cpu backend's products skip it."""
        real = step.rows.locate(len(step.token_ids))[2]
        return jnp.where(real[:, None], self.word_embeddings(step.token_ids), 0)

    @jax.named_scope("head")
    def logits(self, hidden: Array) -> Array:
        """[tokens, embed] to float32 [tokens, vocab]."""
        head = self.word_embeddings if self.config.tie_word_embeddings else self.lm_head
        return self.ops.join_columns(self.ops.project(hidden, head.weight.get_value()), "vocab")

    def cache_shapes(self, size: CacheSize) -> Caches:
        ways = self.ops.layout.ways
        whole = replace(size, slots=size.slots * ways("slots"), pages=size.pages * ways("pages"))
        return tuple(layer.attention.cache_shapes(whole) for layer in self.layers)

    def empty_caches(self, size: CacheSize) -> Caches:
        caches: Caches = jax.tree.map(
            lambda x: jnp.zeros(x.shape, x.dtype, device=x.sharding), self.cache_shapes(size)
        )
        return caches


def extents(config: Config) -> list[Extent]:
    """What a layout must deal out evenly."""
    dense_width = config.intermediate_size if config.first_k_dense_replace else 0
    return [
        Extent("heads", config.num_attention_heads, "attention heads"),
        Extent("experts", config.num_experts, "experts"),
        Extent("expert_mlp", config.moe_intermediate_size, "channels of an expert"),
        Extent("mlp", config.shared_expert_size, "channels of the shared expert"),
        Extent("mlp", dense_width, "channels of the dense MLP"),
        Extent("vocab", config.vocab_size, "tokens of the vocabulary"),
    ]
