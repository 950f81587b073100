"""Writes the commands that would launch a planned deployment."""

import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import PurePath

import jax

from ling_jax.chat.registry import REASONING_PARSERS, TOOL_CALL_PARSERS
from ling_jax.engine.limits import MAX_DRAFTS
from ling_jax.models.registry import family_of
from ling_jax.modules.cache import PAGE_SIZE
from ling_jax.planner.footprint import footprint
from ling_jax.planner.inputs import Deployment, Workload
from ling_jax.planner.steps import deployed_model
from sharding import parse_layout

_AIV = "HCCL_OP_EXPANSION_MODE=AIV"  # runs collectives on the vector cores


@dataclass(frozen=True)
class Command:
    """A shell command, whether it is the vendor's recipe, and a note on how far to trust it."""

    line: str
    is_official: bool
    status: str


@dataclass(frozen=True)
class Commands:
    """The names are the keys of a plan's JSON. `for_agents` are flags that either server takes."""

    ling_jax: Command
    ling_jax_serve: Command
    vllm_ascend: Command
    for_agents: str | None


def launch_commands(
    deployment: Deployment, workload: Workload, shares_prefixes: bool, cache_bytes: int = 0
) -> Commands:
    return Commands(
        ling_jax_command(deployment, workload),
        serve_command(deployment, workload, cache_bytes),
        vllm_command(deployment, workload, shares_prefixes),
        _agent_flags(deployment),
    )


def serve_command(deployment: Deployment, workload: Workload, cache_bytes: int) -> Command:
    """Returns the command that would serve the deployment with ling-jax, on the cards."""
    words = ["python", "-m", "ling_jax.serve", *_engine_options(deployment, workload)]
    if cache_bytes:  # by default the engine keeps a far smaller pool than was planned
        words += _flags(cache_bytes=f"{cache_bytes >> 20}MiB")
    status = " ".join(["It has never met a card.", *_conversion(deployment)])
    return Command(shlex.join([*words, "--device", "npu"]), False, status)


def ling_jax_command(deployment: Deployment, workload: Workload) -> Command:
    """Returns the command that runs the deployment on the emulator."""
    words = ["python", "-m", "ling_jax.generate", *_engine_options(deployment, workload)]
    status = "It emulates the cards on a CPU"
    status += ", and has not been run on real weights." if deployment.preset else "."
    status = " ".join([status, *_conversion(deployment)])
    if workload.drafts > MAX_DRAFTS:
        status += f" It drafts at most {MAX_DRAFTS} tokens."
    if deployment.chip.name == deployment.chip.base:
        words += _flags(chip=deployment.chip.name)
    else:
        status += " Add --chip with your chip's file."
    return Command(shlex.join(words), False, status)


def vllm_command(
    deployment: Deployment, workload: Workload, shares_prefixes: bool = False
) -> Command:
    """Returns the command that would serve the deployment with vllm-ascend."""
    layout = deployment.layout
    words = ["vllm", "serve", _checkpoint(deployment), "--trust-remote-code"]
    words += _flags(tensor_parallel_size=layout.tp, data_parallel_size=layout.dp)
    if layout.pp > 1:
        words += _flags(pipeline_parallel_size=layout.pp)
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
        words += ["--mamba_cache_dtype", "float32"]  # as the recipe spells it
    if deployment.stack.constants.decode_launch_us:
        words.append("--enforce-eager")
    else:
        words += _flags(compilation_config=json.dumps({"cudagraph_mode": "FULL_DECODE_ONLY"}))
    if shares_prefixes:
        words.append("--enable-prefix-caching")
    if _follows_recipe(deployment):
        words += _flags(chat_template="chat_template.jinja")
    if workload.drafts:
        speculation = {"method": "mtp", "num_speculative_tokens": workload.drafts}
        words += _flags(speculative_config=json.dumps(speculation))
    changes = _changes_from_the_recipe(deployment, workload)
    status = (
        f"Untried: it differs from the official recipe in its {', '.join(changes)}."
        if changes
        else "The official recipe's settings. It needs cann-recipes-infer's patches to 0.20.2."
    )
    variables = _vllm_variables(deployment)
    if deployment.mode.name == "aiv" and changes:
        variables.append(_AIV)
    elif deployment.mode.name == "aiv":
        status += f" The plan also assumes {_AIV}, which the recipe does not set."
    line = " ".join([*variables, shlex.join(words)])
    return Command(line, not changes, " ".join([status, *_caveats(deployment)]))


def _engine_options(deployment: Deployment, workload: Workload) -> list[str]:
    words = _flags(model=_checkpoint(deployment), layout=deployment.layout, backend="ascend")
    words += _flags(max_model_len=workload.context, max_num_seqs=workload.concurrency)
    words += _flags(prefill_chunk=workload.batched_tokens)
    words += _rope_scaling(deployment, "--rope-scaling", lambda x: x)
    if workload.drafts:
        words += _flags(drafts=min(workload.drafts, MAX_DRAFTS))
    return words


def _follows_recipe(deployment: Deployment) -> bool:
    """Whether the model is served by the vendor's patches to vllm-ascend 0.20.2."""
    return deployment.preset is not None and deployment.preset.has_vendor_recipe


def _vllm_variables(deployment: Deployment) -> list[str]:
    variables = ["VLLM_VERSION=0.20.2", "VLLM_USE_V1=1"] if _follows_recipe(deployment) else []
    variables.append("HCCL_BUFFSIZE=400")
    if deployment.layout.pp > 1:
        stages = deployment.layout.stage_layers(len(footprint(deployment).layers))
        variables.append(f"VLLM_PP_LAYER_PARTITION={','.join(str(len(x)) for x in stages)}")
    return variables


def _agent_flags(deployment: Deployment) -> str | None:
    """Returns the flags that make a server parse the family's tool calls and its reasoning."""
    chat = family_of(deployment.config).chat_format
    words = []
    for name, syntax in TOOL_CALL_PARSERS.items():
        if syntax is chat.tool_syntax:
            words += ["--enable-auto-tool-choice", *_flags(tool_call_parser=name)]
    for name, reasoning in REASONING_PARSERS.items():
        if reasoning is chat.reasoning:
            words += _flags(reasoning_parser=name)
    return shlex.join(words) or None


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

    One that has yet to be quantised is named as a local folder.
    """
    if _conversion(deployment):
        path = PurePath(deployment.model)
        name = path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")
        return f"./{name or 'model'}-{deployment.weights}"
    is_other_release = deployment.preset is not None and deployment.weights != "bfloat16"
    return deployment.model + (f"-{deployment.weights}" if is_other_release else "")


def _conversion(deployment: Deployment) -> list[str]:
    """Says how to get the weights in their format, unless a known checkpoint has them so."""
    is_published = deployment.is_quantised or (deployment.preset and deployment.weights != "w8a8")
    if is_published or deployment.weights == "bfloat16":
        return []
    if deployment.weights == "w8a8":
        return ["First write that folder with ling-jax convert --quantize w8a8 --to hf."]
    return [f"First put a checkpoint in {deployment.weights} in that folder."]


def _changes_from_the_recipe(deployment: Deployment, workload: Workload) -> list[str]:
    """Returns the names of the settings that differ from the vendor's recipe."""
    same = {
        "model": _follows_recipe(deployment),
        "layout": deployment.layout in map(parse_layout, ("a2", "a3")),
        "chip": deployment.chip.hbm_gib == 64,
        "RoPE scaling": deployment.config.yarn is None,
        "weight format": deployment.weights == "bfloat16",
        "graph capture": not deployment.stack.constants.decode_launch_us,
    }
    for name in ("context", "concurrency", "batched_tokens", "drafts", "memory_share"):
        same[name.replace("_", " ")] = getattr(workload, name) == getattr(Workload, name)
    return [name for name, is_same in same.items() if not is_same]


def _caveats(deployment: Deployment) -> list[str]:
    """Returns a sentence for each part of the layout that vLLM cannot reproduce."""
    layout = deployment.layout
    caveats = _conversion(deployment)
    spreads_experts = deployment.has_experts and (layout.ep > 1 or layout.dp > 1)
    if spreads_experts and layout.ep != layout.stage_devices:
        caveats.append(
            f"vLLM spreads the experts over all {layout.stage_devices} ranks, so it has no exact "
            f"match for ep={layout.ep}."
        )
    if layout.sp > 1 or layout.cp > 1:
        caveats.append("Its context parallelism is not known to work for this architecture.")
    if layout.exchange != layout.topology.exchange or layout.all_reduce != "flat":
        caveats.append("It chooses its own exchange and all-reduce.")
    if layout.rules.overridden:
        caveats.append("It has no option for sharding rules.")
    if layout.devices > layout.topology.server_devices:
        caveats.append("Add vLLM's own options for several servers.")
    if _follows_recipe(deployment):
        caveats.append("Run it beside the checkpoint's chat_template.jinja.")
    return caveats
