"""The operations that modules call. Only this object knows the backend and the layout.

Modules run once on each rank, on that rank's slices. What the ranks must exchange is here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, Mesh

from ling_jax.kernels.attention import reference as attention_reference
from ling_jax.kernels.attention.api import attend
from ling_jax.kernels.attention.pages import append_latents
from ling_jax.kernels.backend import Backend
from ling_jax.kernels.convolution import causal_convolution
from ling_jax.kernels.delta_rule import cpu as delta_rule_cpu
from ling_jax.kernels.delta_rule.api import kda_rows
from ling_jax.kernels.delta_rule.schedule import default_schedule
from ling_jax.kernels.dense.api import project, project_all, project_exactly, project_heads
from ling_jax.kernels.dense.xla import lookup
from ling_jax.kernels.experts import reference as experts_reference
from ling_jax.kernels.experts.api import mix_experts
from ling_jax.kernels.rows import Rows
from ling_jax.kernels.weight import Weight
from sharding.axes import RULES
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
    ) -> tuple[Array, Array]:
        """MLA's output [tokens, heads, value], and the pages with this step's latents added.

        The up-projection is absorbed into the query and the output, so no key or value is formed.
        """
        (_, heads, plain), (outputs, rank) = q_plain.shape, up_projection.shape
        by_head = partial(
            project_heads, weight=up_projection, dtype=self.dtype, backend=self.backend
        )
        absorbed = by_head(q_plain, rows=range(plain), sums_rows=True)
        q = jnp.concatenate([absorbed, q_rotary], axis=-1).astype(self.dtype)
        pages = append_latents(pages, latents.astype(self.dtype), rows, page_table)
        form = (
            attention_reference.attend
            if self.differentiable
            else partial(attend, backend=self.backend)
        )
        mixed, _ = form(q, pages, rows, page_table, rank, scale)
        return by_head(mixed, rows=range(plain, outputs // heads), sums_rows=False), pages

    def mix_experts(
        self,
        x: Array,
        real: Array,
        route: Router,
        matrices: tuple[Weight, Weight, Weight],
        limit: float | None,
    ) -> Array:
        """The routed experts' weighted sum, as a term for `add_terms` over `mlp`."""
        form = (
            experts_reference.mix_experts
            if self.differentiable
            else partial(mix_experts, backend=self.backend)
        )

        def mix(x: Array, chosen: Array, weights: Array) -> Array:
            return form(x, chosen, weights, matrices, limit, self.dtype)

        experts = LocalExperts(matrices[0].data.shape[0], mix)
        return mix_across_ranks(self.layout, x, real, route, experts, self.dtype)

    def _ranks(self, axis: str | None) -> Group:
        return Group(self.layout, RULES[axis])
