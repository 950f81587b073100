"""Everything private that the backend needs from JAX, and what differs between its versions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from jax._src import source_info_util
from jax._src.pallas import pallas_call
from jax.interpreters import mlir

from ascend_xla_backend.errors import Source

pallas_call_p = pallas_call.pallas_call_p
lower_as_jax_does: Callable[..., Any] = pallas_call._pallas_call_lowering


def replace_pallas_lowering(rule: Callable[..., Any]) -> None:
    mlir.register_lowering(pallas_call_p, rule)


def watch_eager_pallas_calls(watch: Callable[[Sequence[Any], Mapping[str, Any]], None]) -> None:
    """`watch` is given the arrays and parameters of each call that runs outside jit."""
    run = pallas_call_p.impl

    def watched(*arrays: Any, **params: Any) -> Any:
        watch(arrays, params)
        return run(*arrays, **params)

    pallas_call_p.def_impl(watched)


def metadata_at_trace_time(lowering_context: Any) -> Mapping[str, str]:
    equation = lowering_context.jaxpr_eqn_ctx
    return (equation and equation.xla_metadata) or {}


def source_of(equation: Any) -> Source | None:
    """The innermost frame outside JAX: a line of the user's kernel."""
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return Source(frame.file_name, frame.start_line) if frame else None


def attributed_to(traceback: Any) -> AbstractContextManager[Any]:
    """Equations that are traced inside take their source from an earlier equation's traceback."""
    return source_info_util.user_context(traceback)


def source_of_kernel(jaxpr: Any) -> Source | None:
    info = jaxpr.debug_info
    return Source(info.func_filename, info.func_lineno) if info.func_filename else None


def open_jaxpr(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether or not this version wraps them in a ClosedJaxpr."""
    constants = getattr(jaxpr, "consts", ())
    return (jaxpr if hasattr(jaxpr, "constvars") else jaxpr.jaxpr), constants


def block_type(block_mapping: Any) -> Any:
    return getattr(block_mapping, "block_aval", None) or block_mapping.transformed_block_aval


def scan_counts(params: Mapping[str, Any], operands: int) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].update(range(operands)).unpack()
    return len(list(constants)), len(list(carries))
