"""Checks the options of an `LLM` that concern its engine, its device and its processes."""

from typing import cast, get_args

import ascend_xla_backend as ascend
from ling_jax.engine.devices import AscendRuntime, JaxDevices
from ling_jax.engine.limits import MAX_DRAFTS, Eviction, Limits
from ling_jax.errors import LingError
from ling_jax.kernels.backend import check_backend
from ling_jax.models.config import ModelConfig
from ling_jax.sampling import whole_number, whole_number_up_to
from sharding import Layout, hosts

DEFAULT_MAX_MODEL_LEN = 32768
MAX_NUM_SEQS = 4096
MAX_PREFILL_CHUNK = 65536


def engine_limits(
    config: ModelConfig,
    layout: Layout,
    *,
    max_model_len: int | None,
    max_num_seqs: int,
    prefill_chunk: int,
    drafts: int,
    prefix_caching: bool,
    cache_bytes: int | None,
    prefix_eviction: str = "importance",
) -> Limits:
    if prefix_eviction not in get_args(Eviction):
        raise LingError(f"prefix_eviction is {prefix_eviction!r:.40}. Choose importance or lru.")
    context = config.context_length
    if max_model_len is None:
        max_model_len = min(context, DEFAULT_MAX_MODEL_LEN)
    why = ", the model's context. rope_scaling stretches that"
    return Limits(
        max_model_len=whole_number_up_to("max_model_len", max_model_len, context, why),
        max_num_seqs=whole_number_up_to("max_num_seqs", max_num_seqs, MAX_NUM_SEQS),
        prefill_chunk=whole_number_up_to("prefill_chunk", prefill_chunk, MAX_PREFILL_CHUNK),
        replicas=layout.dp,
        drafts=whole_number_up_to("drafts", drafts, MAX_DRAFTS, least=0),
        prefix_caching=bool(prefix_caching),
        cache_bytes=None if cache_bytes is None else whole_number("cache_bytes", cache_bytes, 1),
        prefix_eviction=cast(Eviction, prefix_eviction),
    )


def check_drafts(name: str, config: ModelConfig, limits: Limits) -> None:
    if limits.drafts and not config.num_nextn_predict_layers:
        raise LingError(f"{name} {config.why_no_mtp}, so it cannot draft. Leave drafts at 0.")


def backend_for(backend: str, device: str) -> str:
    """Checks that a backend and a device go together. On a card, `auto` is the ascend backend."""
    check_backend(backend)
    if device not in ("emulator", "npu"):
        raise LingError(f"There is no device {device!r:.40}. Choose emulator, or npu for a card.")
    if device == "npu" and backend not in ("auto", "ascend"):
        raise LingError(f"The device npu is for the ascend backend, not {backend}. Choose that.")
    return "ascend" if device == "npu" else backend


def find_device(
    backend: str, device: str, chip: str | ascend.Chip | None, layout: Layout
) -> JaxDevices:
    """Returns what the steps will run on. A card is opened, and refused if it will not do."""
    if backend != "ascend":
        if chip is not None:
            raise LingError(f"A chip is for the ascend backend, not {backend}. Choose that too.")
        return JaxDevices()
    if device == "emulator":
        chip = chip or ascend.current_chip() or layout.topology.chip
    try:
        with ascend.on_device(device, chip):
            return AscendRuntime(device, cast(ascend.Chip, ascend.current_chip()))
    except ascend.DeviceError:
        raise
    except ascend.AscendError as error:
        raise LingError(str(error)) from None


def join_processes(
    coordinator: str | None, num_processes: int | None, process_id: int | None, timeout: float
) -> None:
    """Waits for the other processes of a layout, if it has any."""
    if coordinator is not None and num_processes is not None and process_id is not None:
        hosts.join(coordinator, num_processes, process_id, timeout)
    elif (coordinator, num_processes, process_id) != (None, None, None):
        raise LingError("coordinator, num_processes and process_id go together. Give all three.")
