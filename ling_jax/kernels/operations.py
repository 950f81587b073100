"""The operations that modules call. Only this object knows the backend and the layout.

Modules run once on each rank, on that rank's slices. What the ranks must exchange is here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from ling_jax.kernels import sequence_parallel
from ling_jax.kernels.attention import reference as attention_reference
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.context_parallel import Context
from ling_jax.kernels.convolution import causal_convolution
from ling_jax.kernels.delta_rule import cpu as delta_rule_cpu
from ling_jax.kernels.delta_rule.api import kda_rows
from ling_jax.kernels.delta_rule.schedule import default_schedule
from ling_jax.kernels.dense.api import project, project_all, project_exactly, project_heads
from ling_jax.kernels.dense.xla import lookup
from ling_jax.kernels.experts import reference as experts_reference
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.sparse.attention import Index, attend_sparsely
from ling_jax.kernels.sparse.keys import pool_keys
from ling_jax.kernels.weight import Weight
from sharding.axes import RULES, SP
from sharding.collectives import Group
from sharding.devices import single_device_mesh
from sharding.exchange import LocalExperts, Router, mix_across_ranks
from sharding.layout import Layout


@dataclass(frozen=True)
class Operations:
    """Results are float32; `dtype` is the type of matmul operands, latents and summed terms.

    `differentiable` swaps loops of run-time length for forms that `jax.grad` accepts. It needs the
    xla backend, float32 weights and rows with a stride, and it evaluates every expert.
    """

    backend: Backend = "xla"
    dtype: jnp.dtype = field(default_factory=lambda: jnp.dtype("float32"))
    layout: Layout = field(default_factory=Layout)
    mesh: Mesh | AbstractMesh = field(default_factory=single_device_mesh)
    differentiable: bool = False

    def check_gate(self, lower_bound: float | None) -> None:
        """Refuses a KDA gate whose range this backend's prefill kernel cannot compute exactly."""
        if self.backend in ("pallas", "ascend"):
            default_schedule(None, lower_bound)

    def add_terms(self, term: Array, axis: str | None) -> Array:
        """Completes a sum over a logical axis, of which each rank has taken its own part."""
        ranks = self._ranks(axis)
        if ranks.size == 1:
            return term
        return ranks.all_reduce(term.astype(self.dtype)).astype(jnp.float32)

    def join_columns(self, x: Array, axis: str) -> Array:
        """All of [tokens, axis], from each rank's own columns."""
        return self._ranks(axis).all_gather(x, axis=1)

    def split_rows(self, rows: Rows, tokens: int) -> Rows:
        """This rank's piece of a step. Only prefill is split: every sp rank decodes all rows."""
        if self.layout.sp == 1 or rows.is_decode:
            return rows
        size = -(-tokens // self.layout.sp)
        return replace(rows.piece(self._pieces.index() * size, size), whole=rows)

    def split_tokens(self, x: Array, rows: Rows) -> Array:
        """This rank's piece of x [tokens, ...], where `rows` are from `split_rows`."""
        return self._pieces.share(x) if rows.whole else x

    def join_tokens(self, x: Array, rows: Rows, tokens: int) -> Array:
        return self._pieces.all_gather(x)[:tokens] if rows.whole else x

    @jax.named_scope("embedding")
    def embed(self, token_ids: Array, table: Weight) -> Array:
        owner, row = jnp.divmod(token_ids, table.data.shape[0])
        is_own = owner == self._ranks(table.axes[0]).index()
        return self.add_terms(jnp.where(is_own[:, None], lookup(row, table), 0), table.axes[0])

    def project(self, x: Array, weight: Weight) -> Array:
        """[tokens, in] to [tokens, out]. If `in` is split, this is a term for `add_terms`."""
        return project(x, weight, self.dtype, self.backend)

    def project_all(self, x: Array, weights: Sequence[Weight]) -> list[Array]:
        return project_all(x, weights, self.dtype, self.backend)

    def project_exactly(self, x: Array, matrix: Array) -> Array:
        return project_exactly(x, matrix, self.backend)

    def convolve(self, x: Array, taps: Array, pool: Array, rows: Rows) -> tuple[Array, Array]:
        """KDA's short convolution and its SiLU, and the updated pool of histories."""
        if rows.whole:
            return sequence_parallel.convolve(self._pieces, self.convolve, x, taps, pool, rows)
        if self.backend == "cpu":
            return delta_rule_cpu.convolve(x, taps, pool, rows)
        y, pool = causal_convolution(x, taps, pool, rows)
        return jax.nn.silu(y), pool

    def kda(
        self,
        inputs: tuple[Array, Array, Array, Array, Array],
        pool: Array,
        rows: Rows,
        lower_bound: float | None,
    ) -> tuple[Array, Array]:
        """q, k, v, g and beta [tokens, heads, ...] to the output, and the updated state pool."""
        if rows.whole:
            kernel = partial(self.kda, lower_bound=lower_bound)
            return sequence_parallel.kda(self._pieces, kernel, inputs, pool, rows)
        q, k, v, g, beta = inputs
        if self.backend != "cpu":  # whose kernel has no matmul to narrow them for
            inputs = q.astype(self.dtype), k.astype(self.dtype), v.astype(self.dtype), g, beta
        output, pool = kda_rows(inputs, pool, rows, lower_bound, self.backend)
        return output.astype(jnp.float32), pool

    def latent_attention(
        self,
        q_plain: Array,
        q_rotary: Array,
        latents: Array,
        up_projection: Weight,
        pages: Array,
        rows: Rows,
        page_table: Array,
        scale: float,
        index: Index | None = None,
    ) -> tuple[Array, Array]:
        """MLA's output [tokens, heads, value], and the pages with this step's latents added.

        The up-projection is absorbed into the query and the output, so no key or value is formed.
        With an `index`, each token attends only to those that it chooses.
        """
        (_, heads, plain), (outputs, rank) = q_plain.shape, up_projection.shape
        by_head = partial(
            project_heads, weight=up_projection, dtype=self.dtype, backend=self.backend
        )
        absorbed = by_head(q_plain, rows=range(plain), sums_rows=True)
        context = Context(self.layout, rows, page_table, len(latents))
        pages = context.append(pages, latents.astype(self.dtype))
        q = context.gather_queries(jnp.concatenate([absorbed, q_rotary], -1).astype(self.dtype))
        if index:
            parts = attend_sparsely(q, pages, index, context, rank, scale, self.backend)
        elif self.differentiable:
            parts = attention_reference.attend(q, pages, rows, page_table, range(rank), scale)
        else:
            own, ways = context.rows_over(pages), self.layout.cp
            parts = attend(q, pages, own, page_table, rank, scale, self.backend, None, ways)
        mixed = context.merge(*parts, self.dtype)
        return by_head(mixed, rows=range(plain, outputs // heads), sums_rows=False), pages

    def append_keys(self, keys: Array, pages: Array, rows: Rows, page_table: Array) -> Array:
        """The indexer's pages, with a key added for each of this step's tokens."""
        context = Context(self.layout, rows, page_table, len(keys))
        return context.append(pages, keys.astype(self.dtype))

    def append_pooled_keys(
        self,
        keys: Array,
        gates: Array,
        bias: Array,
        pages: Array,
        recent: Array,
        rows: Rows,
        page_table: Array,
    ) -> tuple[Array, Array]:
        """The same for each block that this step completes, and the updated `recent`."""
        context = Context(self.layout, rows, page_table, len(keys))
        entries = context.gather_step(jnp.concatenate([keys, gates], axis=-1))
        pooled, places, recent = pool_keys(entries, bias, recent, rows.whole or rows)
        return context.write(pages, pooled.astype(self.dtype), places), recent

    def mix_experts(
        self,
        x: Array,
        rows: Rows,
        route: Router,
        matrices: tuple[Weight, Weight, Weight],
        limit: float | None,
    ) -> Array:
        """The routed experts' weighted sum, as a term for `add_terms` over `mlp`. Padding is 0."""
        form = (
            experts_reference.mix_experts
            if self.differentiable
            else partial(mix_experts, backend=self.backend)
        )

        def mix(x: Array, chosen: Array, weights: Array) -> Array:
            return form(x, chosen, weights, matrices, limit, self.dtype)

        experts = LocalExperts(matrices[0].data.shape[0], mix)
        # Ranks that all decode the same tokens take a share each, so that all get one result.
        sharers = Group(self.layout, () if rows.whole else ("sp_ep",))
        own, real = sharers.share(x), sharers.share(rows.locate(len(x))[2])
        term = mix_across_ranks(self.layout, own, real, route, experts, self.dtype)
        return sharers.all_gather(term)[: len(x)]

    @property
    def _pieces(self) -> Group:
        return Group(self.layout, SP)

    def _ranks(self, axis: str | None) -> Group:
        return Group(self.layout, RULES[axis])
