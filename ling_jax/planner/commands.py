"""Writes the commands that would launch a planned deployment."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass

import jax

from ling_jax.engine.limits import MAX_DRAFTS
from ling_jax.modules.cache import PAGE_SIZE
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.steps import deployed_model
from sharding import parse_layout


@dataclass(frozen=True)
class Command:
    """A shell command, whether it is the vendor's recipe, and a note on how far to trust it."""

    line: str
    is_official: bool
    status: str


def ling_jax_command(deployment: Deployment, workload: Workload) -> Command:
    """Returns the command that runs the deployment on the emulator."""
    words = ["python", "-m", "ling_jax.generate", "--model", _checkpoint(deployment)]
    words += ["--layout", str(deployment.layout), "--backend", "ascend"]
    words += _flags(max_model_len=workload.context, max_num_seqs=workload.concurrency)
    words += _flags(prefill_chunk=workload.batched_tokens)
    words += _rope_scaling(deployment, "--rope-scaling", lambda x: x)
    drafts = min(workload.drafts, MAX_DRAFTS)
    if drafts:
        words += _flags(drafts=drafts)
    status = "It emulates the cards on a CPU"
    status += ", and has not been run on real weights." if deployment.preset else "."
    if deployment.preset and deployment.weights == "w8a8":
        status += " First write that folder with ling-jax convert."
    if drafts < workload.drafts:
        status += f" It drafts at most {MAX_DRAFTS} tokens."
    if deployment.chip.name == deployment.chip.base:
        words += _flags(chip=deployment.chip.name)
    else:
        status += " Add --chip with your chip's file."
    return Command(shlex.join(words), False, status)


def vllm_command(deployment: Deployment, workload: Workload) -> Command:
    """Returns the command that would serve the deployment with vllm-ascend."""
    layout = deployment.layout
    words = ["vllm", "serve", _checkpoint(deployment), "--trust-remote-code"]
    words += _flags(tensor_parallel_size=layout.tp, data_parallel_size=layout.dp)
    if layout.ep > 1 and deployment.has_experts:
        words.append("--enable-expert-parallel")
    if layout.sp > 1:
        words += _flags(prefill_context_parallel_size=layout.sp)
    if layout.cp > 1:
        words += _flags(decode_context_parallel_size=layout.cp)
    words += _rope_scaling(deployment, "--hf-overrides", lambda x: {"rope_scaling": x})
    words += _flags(
        max_model_len=workload.context,
        max_num_seqs=workload.sequences(layout),
        max_num_batched_tokens=workload.batched_tokens,
        block_size=PAGE_SIZE,
        gpu_memory_utilization=workload.memory_share,
    )
    caches = jax.tree.leaves(deployed_model(deployment).cache_spec())
    if any(spec.content == "state" for spec in caches):
        words += _flags(mamba_ssm_cache_dtype="float32")
    words += _flags(compilation_config=json.dumps({"cudagraph_mode": "FULL_DECODE_ONLY"}))
    if workload.drafts:
        speculation = {"method": "mtp", "num_speculative_tokens": workload.drafts}
        words += _flags(speculative_config=json.dumps(speculation))
    changes = _changes_from_the_recipe(deployment, workload)
    status = (
        f"Untried: it differs from the official recipe in its {', '.join(changes)}."
        if changes
        else "The official recipe's settings. It needs cann-recipes-infer's patches to 0.20.2."
    )
    return Command(
        f"HCCL_BUFFSIZE=400 {shlex.join(words)}",
        not changes,
        " ".join([status, *_caveats(deployment)]),
    )


def _flags(**options: object) -> list[str]:
    """Spells keywords as command-line options, each followed by its value."""
    words = []
    for key, value in options.items():
        words += [f"--{key.replace('_', '-')}", str(value)]
    return words


def _rope_scaling(deployment: Deployment, flag: str, wrap: Callable[[object], object]) -> list[str]:
    """Returns the option that passes on the config's YaRN settings, if it has any."""
    if not (yarn := deployment.config.yarn):
        return []
    values = {key: value for key, value in asdict(yarn).items() if value is not None}
    scaling = {"rope_type": "yarn", "rope_theta": deployment.config.rope_theta} | values
    return [flag, json.dumps(wrap(scaling))]


def _checkpoint(deployment: Deployment) -> str:
    """Returns the checkpoint's name. A preset's quantised releases add their format to it.

    No release is in W8A8, so that is named as a local folder.
    """
    if deployment.preset and deployment.weights == "w8a8":
        return f"./{deployment.model.rpartition('/')[2]}-w8a8"
    is_other_release = deployment.preset is not None and deployment.weights != "bfloat16"
    return deployment.model + (f"-{deployment.weights}" if is_other_release else "")


def _changes_from_the_recipe(deployment: Deployment, workload: Workload) -> list[str]:
    """Returns the names of the settings that differ from the vendor's recipe."""
    same = {
        "model": deployment.preset is not None and deployment.preset.has_vendor_recipe,
        "layout": deployment.layout in map(parse_layout, ("a2", "a3")),
        "chip": deployment.chip.hbm_gib == 64,
        "RoPE scaling": deployment.config.yarn is None,
        "weight format": deployment.weights == "bfloat16",
    }
    for name in ("context", "concurrency", "batched_tokens", "drafts", "memory_share"):
        same[name.replace("_", " ")] = getattr(workload, name) == getattr(Workload, name)
    return [name for name, is_same in same.items() if not is_same]


def _caveats(deployment: Deployment) -> list[str]:
    """Returns a sentence for each part of the layout that vLLM cannot reproduce."""
    layout = deployment.layout
    caveats = []
    spreads_experts = deployment.has_experts and (layout.ep > 1 or layout.dp > 1)
    if spreads_experts and layout.ep != layout.devices:
        caveats.append(
            f"vLLM spreads the experts over all {layout.devices} ranks, so it has no exact match "
            f"for ep={layout.ep}."
        )
    if layout.sp > 1 or layout.cp > 1:
        caveats.append("Its context parallelism is not known to work for this architecture.")
    if layout.exchange != layout.topology.exchange or layout.all_reduce != "flat":
        caveats.append("It chooses its own exchange and all-reduce.")
    if layout.rules.overridden:
        caveats.append("It has no option for sharding rules.")
    if layout.devices > layout.topology.devices // layout.topology.servers:
        caveats.append("Add vLLM's own options for several servers.")
    return caveats
