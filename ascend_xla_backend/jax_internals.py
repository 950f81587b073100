"""Everything private that the backend needs from JAX, and what differs between its versions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from jax import Array
from jax._src import core, source_info_util
from jax._src.interpreters import mlir as lowering_tables
from jax._src.interpreters import partial_eval
from jax._src.pallas import core as pallas_core
from jax._src.pallas import hlo_interpreter, mpmd, pallas_call
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import mlir
from jax.typing import ArrayLike

from ascend_xla_backend.errors import Source
from ascend_xla_backend.jax_types import Function, JaxprLike, Params

Traceback: TypeAlias = source_info_util.Traceback
BlockMapping: TypeAlias = pallas_core.BlockMapping  # a BlockSpec, once it is traced
GridMapping: TypeAlias = pallas_core.GridMapping

pallas_call_p = pallas_call.pallas_call_p
lower_as_jax_does: Function = pallas_call._pallas_call_lowering
_run_as_jax_does: Function = pallas_call_p.impl
mesh_kernel_p = mpmd.mpmd_map_p  # of pl.kernel, pl.core_map and Mosaic GPU's `kernel`
lower_mesh_kernel_as_jax_does: Function = lowering_tables._lowerings[mesh_kernel_p].rule


def replace_pallas_lowering(rule: Function) -> None:
    """Makes `rule` the lowering of every pallas_call in this process."""
    mlir.register_lowering(pallas_call_p, rule)


def replace_mesh_kernel_lowering(rule: Function) -> None:
    """Makes `rule` the lowering of every kernel over a mesh of cores in this process."""
    mlir.register_lowering(mesh_kernel_p, rule)


def describe_host_as_tpu(is_wanted: Callable[[], bool]) -> None:
    """Lets `pltpu.get_tpu_info` answer on a CPU, as for a TPU v6e, whenever `is_wanted()`.

    `pltpu.emit_pipeline` asks it for the TPU's tiling as it is traced.
    """
    from jax._src.pallas.mosaic import tpu_info  # importing Mosaic is slow

    def describe() -> tpu_info.TpuInfo:
        if not is_wanted():
            raise ValueError("Unsupported TPU device kind: cpu")
        return tpu_info.get_tpu_info_for_chip(tpu_info.ChipVersion.TPU_V6E, 1)

    tpu_info.registry.setdefault("cpu", describe)


def watch_eager_pallas_calls(watch: Callable[[Sequence[Array], Params], None]) -> None:
    """Gives `watch` the arrays and parameters of each pallas_call that runs outside jit."""

    def watched(*arrays: Array, **params: Any) -> Sequence[Array]:
        watch(arrays, params)
        return _run_as_jax_does(*arrays, **params)

    pallas_call_p.def_impl(watched)


def interpret_pallas_call(arrays: Sequence[Array], params: Params) -> Sequence[Array]:
    """Runs a pallas_call as `interpret=True` does, even under `emulate`."""
    others = {key: value for key, value in params.items() if key != "interpret"}
    results: Sequence[Array] = hlo_interpreter.pallas_call_hlo_interpret(*arrays, **others)
    return results


def metadata_at_trace_time(context: mlir.LoweringRuleContext) -> Mapping[str, str]:
    """Returns the XLA metadata that was in force when the equation being lowered was traced."""
    equation = context.jaxpr_eqn_ctx
    return equation.xla_metadata or {} if equation else {}


def operand_types(context: mlir.LoweringRuleContext) -> Sequence[ShapedArray]:
    """Returns the types of the operands of the equation being lowered, which are arrays."""
    avals: Any = context.avals_in  # JAX declares only the base class
    return avals


def source_of(equation: JaxprEqn) -> Source | None:
    """Returns an equation's innermost frame outside JAX: a line of the user's kernel."""
    frame = source_info_util.user_frame(equation.source_info.traceback)
    return Source(frame.file_name, frame.start_line) if frame else None


def attributed_to(traceback: Traceback | None) -> AbstractContextManager[None]:
    """Gives the equations that are traced inside the source of an earlier equation."""
    return source_info_util.user_context(traceback)


def in_scope(equation: JaxprEqn, scope: str, traceback: Traceback | None) -> JaxprEqn:
    """Returns an equation as if it had been traced in one named scope, at another place."""
    stack = source_info_util.new_name_stack(scope)
    return equation.replace(source_info=source_info_util.SourceInfo(traceback, stack))


def is_tracing() -> bool:
    """Whether a transformation such as `jax.jit` is tracing the caller."""
    return not core.trace_state_clean()


def source_of_kernel(jaxpr: Jaxpr) -> Source | None:
    """Returns the line on which the traced function is defined."""
    info = jaxpr.debug_info
    return Source(info.func_filename, info.func_lineno or 0) if info.func_filename else None


def open_jaxpr(jaxpr: JaxprLike) -> tuple[Jaxpr, Sequence[ArrayLike]]:
    """Returns a jaxpr and its constants, whether or not a ClosedJaxpr wraps them."""
    constants = getattr(jaxpr, "consts", ())
    return (jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr), constants


def expand_high_level_primitives(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Replaces those of `jax.experimental.hijax`, such as `pltpu.einshape`, as jit would."""
    return partial_eval.lower_jaxpr2(jaxpr) if jaxpr.is_high else jaxpr


def type_of(atom: Var | Literal) -> ShapedArray:
    """Returns the type of a variable or a literal that holds an array."""
    aval: Any = atom.aval  # JAX declares only the base class
    return aval


def block_type(block_mapping: Any) -> Any:
    """Returns the type of the ref through which a kernel sees one block."""
    return getattr(block_mapping, "block_aval", None) or block_mapping.transformed_block_aval


def scan_counts(params: Params, operands: int) -> tuple[int, int]:
    """Returns how many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].update(range(operands)).unpack()
    return len(list(constants)), len(list(carries))
