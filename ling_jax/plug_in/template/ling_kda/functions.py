"""vLLM's KDA functions, with its signatures. Each refuses what the kernels would get wrong.

q, k and v are bfloat16 [batch, tokens, heads, head_dim], and so is the output. g, of that shape,
is each token's log decay, and beta [batch, tokens, heads] is after its sigmoid. With `cu_seqlens`
the batch is 1, and as in the stock functions, the output of tokens past its end is left unset.
A state is float32 [heads, value, key].
"""

from collections.abc import Mapping

import torch

from .launches import COMPILED, Batch, Unserved, launch_chunked, launch_recurrent

# Keywords that change no result. Any other might, as `compute_gate` does, unless it is off.
_HINTS = {"safe_gate", "lower_bound", "prebuilt_meta", "chunk_indices", "cu_seqlens_cpu"}
_STATE = (COMPILED.heads, COMPILED.head_dim, COMPILED.head_dim)
_INDEX_TYPES = (torch.int32, torch.int64)


def chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    **keywords: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Prefills each sequence from its own initial state, or from zeros.

    The call must promise a `lower_bound` for g. A g that breaks the promise may give NaN.
    """
    batch = _batch((q, k, v, g, beta), cu_seqlens, scale, use_qk_l2norm_in_kernel, keywords)
    bound = keywords.get("lower_bound") if keywords.get("safe_gate", True) else None
    if not (isinstance(bound, int | float) and bound >= COMPILED.lowest_gate):
        raise Unserved(
            f"The chunked kernel is exact for log decays down to {COMPILED.lowest_gate:.2f}, and "
            "the call's safe_gate and lower_bound do not promise that."
        )
    shape = (batch.sequences, *_STATE)
    if initial_state is None:
        initial_state = torch.zeros(shape, dtype=torch.float32, device=batch.device)
    if initial_state.shape != shape or initial_state.device != batch.device:
        raise Unserved(f"initial_state is not one {list(_STATE)} for each sequence, on q's device.")
    output, final_state = launch_chunked(batch, initial_state)
    return output, final_state if output_final_state else None


def fused_recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: torch.Tensor | None = None,
    ssm_state_indices: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    **keywords: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Decodes, or verifies drafts, for any gate. `initial_state` is the pool, updated in place.

    A sequence starts from the slot in column `num_accepted_tokens - 1` of `ssm_state_indices`, and
    the state after its token t goes to the slot in column t. Slot 0 is neither read nor written.
    """
    if beta is None or initial_state is None or ssm_state_indices is None:
        raise Unserved("The call lacks beta, initial_state or ssm_state_indices.")
    if not inplace_final_state:
        raise Unserved("inplace_final_state is off.")
    batch = _batch((q, k, v, g, beta), cu_seqlens, scale, use_qk_l2norm_in_kernel, keywords)
    _check_pool(initial_state, batch)
    indices = ssm_state_indices[:, None] if ssm_state_indices.ndim == 1 else ssm_state_indices
    indices = _for_each_sequence("ssm_state_indices", indices, 2, batch)
    if not 1 <= indices.shape[1] <= COMPILED.columns:
        raise Unserved(f"ssm_state_indices does not have 1 to {COMPILED.columns} columns.")
    accepted = num_accepted_tokens
    if accepted is not None:
        accepted = _for_each_sequence("num_accepted_tokens", accepted, 1, batch)
    return launch_recurrent(batch, initial_state, indices, accepted), initial_state


def fused_recurrent_kda_fwd(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float,
    initial_state: torch.Tensor,
    inplace_final_state: bool = True,
    cu_seqlens: torch.Tensor | None = None,
    ssm_state_indices: torch.Tensor | None = None,
    num_accepted_tokens: torch.Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: object,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The same, in the form that vLLM's own layer calls to verify drafts."""
    return fused_recurrent_kda(
        q, k, v, g, beta, scale, initial_state, inplace_final_state, use_qk_l2norm_in_kernel,
        cu_seqlens, ssm_state_indices, num_accepted_tokens, **keywords,
    )  # fmt: skip


def _batch(
    inputs: tuple[torch.Tensor, ...],
    cu_seqlens: torch.Tensor | None,
    scale: float | None,
    normalises: bool,
    keywords: Mapping[str, object],
) -> Batch:
    for name, value in keywords.items():
        if name not in _HINTS and value is not None and value is not False:
            raise Unserved(f"The kernels do not implement `{name}`.")
    _check_inputs(*inputs)
    q = inputs[0]
    rows, time = q.shape[:2]
    if not 0 < rows * time <= COMPILED.tokens:
        raise Unserved(f"The call does not have 1 to {COMPILED.tokens} tokens.")
    if cu_seqlens is None:
        cu_seqlens = torch.arange(0, rows * time + 1, time, dtype=torch.int32, device=q.device)
    elif rows != 1 or not _is_index(cu_seqlens, 1, q.device):
        raise Unserved("cu_seqlens is not a vector of integers on q's device, for a batch of 1.")
    if not 0 < len(cu_seqlens) - 1 <= COMPILED.sequences:
        raise Unserved(f"The call does not have 1 to {COMPILED.sequences} sequences.")
    scale = COMPILED.head_dim**-0.5 if scale is None else float(scale)
    return Batch(inputs, cu_seqlens, scale, bool(normalises))


def _check_inputs(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, g: torch.Tensor, beta: torch.Tensor
) -> None:
    if q.shape[2:] != _STATE[:2]:
        raise Unserved(
            f"A token's q is {list(q.shape[2:])}, but the plug-in is for {COMPILED.heads} heads of "
            f"{COMPILED.head_dim}. Export it again, for this model and tensor parallelism."
        )
    if not q.shape == k.shape == v.shape == g.shape or beta.shape != q.shape[:3]:
        raise Unserved("k, v and g do not have q's shape, or beta is not one value for each head.")
    if not q.dtype == k.dtype == v.dtype == torch.bfloat16:
        raise Unserved(f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}, not all bfloat16.")
    if any(x.device != q.device for x in (k, v, g, beta)):
        raise Unserved("q, k, v, g and beta are not on one device.")


def _check_pool(pool: torch.Tensor, batch: Batch) -> None:
    """Slots may have gaps between them, as when vLLM pads them to pages."""
    is_alike = pool.shape[1:] == _STATE and pool.dtype == torch.float32
    if not (is_alike and len(pool) and pool.device == batch.device):
        raise Unserved(f"The pool's slots are not float32 {list(_STATE)}, on q's device.")
    first = pool[0]
    stride = pool.stride(0)
    if not first.is_contiguous() or stride < first.numel() or stride % COMPILED.line:
        raise Unserved("The pool's slots are not dense, and a multiple of 32 bytes apart.")
    if len(pool) * stride > COMPILED.pool_lines * COMPILED.line:
        raise Unserved("The pool is larger than the kernels can address.")


def _for_each_sequence(name: str, x: torch.Tensor, dimensions: int, batch: Batch) -> torch.Tensor:
    """Drops the rows with which vLLM pads a table."""
    if not _is_index(x, dimensions, batch.device) or len(x) < batch.sequences:
        raise Unserved(f"{name} is not a row of integers for each sequence, on q's device.")
    return x[: batch.sequences]


def _is_index(x: object, dimensions: int, device: torch.device) -> bool:
    if not isinstance(x, torch.Tensor):
        return False
    return x.ndim == dimensions and x.dtype in _INDEX_TYPES and x.device == device
