"""Defines the serve command. It also takes the command line of `vllm serve`."""

import json
import os
import re
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from ling_jax.cli.display import note, silence_native_output
from ling_jax.cli.generate import DEMO_NOTICE
from ling_jax.cli.options import (
    CHECKPOINT_HELP,
    CHIP_HELP,
    DEVICE_HELP,
    DRAFTS_HELP,
    LAYOUT_HELP,
    QUANTIZE_HELP,
    ROPE_HELP,
    panel,
)
from ling_jax.cli.served_model import DEMO_NAME, AssetOptions, ServedModel, json_object
from ling_jax.engine.followers import follow, leading
from ling_jax.errors import LingError
from ling_jax.files import parse_json
from ling_jax.llm import LLM
from ling_jax.llm.internals import internals_of
from ling_jax.server.settings import Settings
from sharding import hosts

_model, _parallel, _engine, _http = map(panel, ("Model", "Layout, as in vLLM", "Engine", "HTTP"))
_chat, _hosts = map(panel, ("Chat and sampling", "Several hosts"))
_VLLM_MASTER_PORT = 29501
_DTYPES = {"auto": "bfloat16", "float": "float32"}  # vLLM's other names
_UNITS = {"": 1} | {
    f"{prefix}{binary}": (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for binary in ("", "i")
}


def serve(
    checkpoint: Annotated[str | None, typer.Argument(help=CHECKPOINT_HELP)] = None,
    model: Annotated[str | None, _model("The same as the argument.")] = None,
    config: Annotated[  # `VllmCommand` has read it by now
        Path | None, _model("A YAML file of options. The command line overrides it.")
    ] = None,
    backend: Annotated[str, _model("auto, cpu, xla, pallas or ascend.")] = "auto",
    dtype: Annotated[str, _model("bfloat16 or float32.")] = "bfloat16",
    quantize: Annotated[str | None, _model(QUANTIZE_HELP)] = None,
    quantization: Annotated[
        str | None, _model("As in vLLM, for a quantised checkpoint.", "--quantization", "-q")
    ] = None,
    layout: Annotated[str | None, _model(f"{LAYOUT_HELP} By default, one device.")] = None,
    device: Annotated[str, _model(DEVICE_HELP)] = "emulator",
    chip: Annotated[str | None, _model(CHIP_HELP)] = None,
    tp: Annotated[
        int | None, _parallel("Ranks that split the heads (tp).", "--tensor-parallel-size", "-tp")
    ] = None,
    dp: Annotated[
        int | None,
        _parallel("Replicas that split the requests (dp).", "--data-parallel-size", "-dp"),
    ] = None,
    pp: Annotated[
        int | None,
        _parallel("Stages that split the layers (pp).", "--pipeline-parallel-size", "-pp"),
    ] = None,
    sp: Annotated[
        int | None,
        _parallel("Ranks that split a prompt (sp).", "--prefill-context-parallel-size", "-pcp"),
    ] = None,
    cp: Annotated[
        int | None,
        _parallel("Ranks that split the cache (cp).", "--decode-context-parallel-size", "-dcp"),
    ] = None,
    ep: Annotated[
        bool,
        _parallel(
            "Split the experts over all devices (ep).",
            "--enable-expert-parallel/--no-enable-expert-parallel",
            "-ep",
        ),
    ] = False,
    max_model_len: Annotated[int | None, _engine("The most tokens in a prompt and reply.")] = None,
    rope_scaling: Annotated[str | None, _model(ROPE_HELP)] = None,
    hf_overrides: Annotated[str | None, _model("--rope-scaling, inside vLLM's JSON.")] = None,
    max_num_seqs: Annotated[int, _engine("The most sequences that run together.")] = 16,
    prefill_chunk: Annotated[
        int,
        _engine("The most prompt tokens in a step.", "--prefill-chunk", "--max-num-batched-tokens"),
    ] = 512,
    cache_bytes: Annotated[
        str | None,
        _engine("Each device's caches, such as 4GiB.", "--cache-bytes", "--kv-cache-memory-bytes"),
    ] = None,
    enable_prefix_caching: Annotated[bool, _engine("Reuse the prefixes of prompts.")] = True,
    prefix_eviction: Annotated[str, _engine("importance or lru.")] = "importance",
    drafts: Annotated[int | None, _engine(DRAFTS_HELP)] = None,
    speculative_config: Annotated[
        str | None, _engine("--drafts, as vLLM's JSON.", "--speculative-config", "-sc")
    ] = None,
    warm_up: Annotated[bool, _engine("Compile every step before listening.", "--warm-up")] = False,
    chat_template: Annotated[str | None, _chat("A Jinja file, or its text.")] = None,
    default_chat_template_kwargs: Annotated[
        str | None, _chat('Variables for the template, such as {"enable_thinking":false}.')
    ] = None,
    tool_call_parser: Annotated[str | None, _chat("By default, the model's own.")] = None,
    reasoning_parser: Annotated[str | None, _chat("By default, the model's own.")] = None,
    generation_config: Annotated[
        str, _chat("auto samples as the checkpoint says, and vllm at temperature 1.")
    ] = "auto",
    override_generation_config: Annotated[
        str | None, _chat('Sampling defaults, such as {"temperature":0.6}.')
    ] = None,
    seed: Annotated[int | None, _chat("For requests that have no seed.", min=0)] = None,
    host: Annotated[str, _http("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _http("0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        str | None, _http("The name that clients ask for, or several. By default, the model's.")
    ] = None,
    other_model_name: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    api_key: Annotated[
        str | None, _http("The key that clients must send, or several.", envvar="LING_JAX_API_KEY")
    ] = None,
    other_api_key: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
    max_body_bytes: Annotated[str, _http("The largest request.")] = "16MiB",
    max_queue: Annotated[int, _http("The most sequences that wait.", min=0)] = Settings.max_queue,
    max_output_tokens: Annotated[int | None, _http("The longest reply.", min=1)] = None,
    shutdown_timeout: Annotated[
        int, _http("Seconds for requests to finish after SIGTERM.", min=1)
    ] = 600,
    coordinator: Annotated[str | None, _hosts("The host:port at which process 0 listens.")] = None,
    master_addr: Annotated[str | None, _hosts("That host, as in vLLM.")] = None,
    master_port: Annotated[int, _hosts("That port, as in vLLM.")] = _VLLM_MASTER_PORT,
    num_processes: Annotated[
        int | None, _hosts("How many run this same command.", "--num-processes", "--nnodes")
    ] = None,
    process_id: Annotated[
        int | None, _hosts("From 0, which has the HTTP server.", "--process-id", "--node-rank")
    ] = None,
    peer_timeout: Annotated[
        float, _hosts("Seconds to wait for a process that is missing or silent.")
    ] = hosts.DEFAULT_TIMEOUT,
) -> None:
    """Serve a checkpoint through OpenAI's and Anthropic's APIs.

    Of vLLM's other flags, each is ignored with a note, or is refused if it would change replies.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise LingError('The server needs more packages. Run: pip install "ling-jax[serve]"')
    from ling_jax.server import run
    from ling_jax.server.service import Service

    model = choose_model(checkpoint, model)
    first_key = (os.environ.get("VLLM_API_KEY") or None) if api_key is None else api_key
    keys = () if first_key is None else (first_key, *(other_api_key or ()))
    for name, value in (("--host", host), *(("--api-key", key) for key in keys)):
        if not value.strip():  # as from a variable that was never set
            raise LingError(f"{name} is empty. Give one, or leave the option out.")
    settings = Settings(
        served_model_name or model or DEMO_NAME,
        keys,
        parse_bytes("--max-body-bytes", max_body_bytes),
        max_queue,
        max_output_tokens,
        tuple(other_model_name or ()),
        json_object("--default-chat-template-kwargs", default_chat_template_kwargs),
        seed,
    )
    rope_scaling = choose_rope_scaling(rope_scaling, hf_overrides)
    asset_options = AssetOptions(
        chat_template,
        tool_call_parser,
        reasoning_parser,
        generation_config,
        override_generation_config,
    )
    coordinator = choose_coordinator(coordinator, master_addr, master_port)
    if coordinator:
        silence_native_output()
    elif num_processes == 1 and not process_id:  # vLLM's defaults
        num_processes = process_id = None
    if master_addr and process_id is None:
        process_id = 0
    with nullcontext() if process_id else run.reserve(host, port) as bound:
        served = ServedModel.find(model, rope_scaling)
        served.check_quantization(quantization)
        assets = served.assets(asset_options)
        llm = LLM(
            model,
            backend,
            _DTYPES.get(dtype, dtype),
            choose_layout(layout, tp, dp, ep, sp, cp, pp),
            quantize=quantize,
            device=device,
            chip=chip,
            max_model_len=served.context(max_model_len),
            rope_scaling=rope_scaling,
            max_num_seqs=max_num_seqs,
            prefill_chunk=prefill_chunk,
            drafts=choose_drafts(drafts, speculative_config),
            prefix_caching=enable_prefix_caching,
            cache_bytes=None if cache_bytes is None else parse_bytes("--cache-bytes", cache_bytes),
            prefix_eviction=prefix_eviction,
            coordinator=coordinator,
            num_processes=num_processes,
            process_id=process_id,
            peer_timeout=peer_timeout,
        )
        if model is None:
            note(DEMO_NOTICE)
        engine = internals_of(llm).engine
        with hosts.together(warm_up):
            if warm_up:
                note("Compiling every step.")
                engine.warm_up()
        if bound is None:
            note("Following process 0, which takes the requests.")
            return follow(engine.runner, engine.device)
        with leading(engine.runner) if coordinator else nullcontext():
            service = Service(llm, settings, assets)
            hosts.before_abort(service.lose_host)
            server = run.make_server(service, shutdown_timeout)
            run.stop_on_signals(server)
            note(f"Serving {settings.model_name} at {run.listen(bound)}")
            run.run(server, service, bound)


def choose_coordinator(coordinator: str | None, address: str | None, port: int) -> str | None:
    """Returns `--coordinator`, or the same from vLLM's `--master-addr` and `--master-port`."""
    if address is None:
        return coordinator
    if coordinator is not None:
        raise LingError("--coordinator and --master-addr say the same. Give only one.")
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def choose_model(argument: str | None, option: str | None) -> str | None:
    """Returns the checkpoint that was named. None is the demo, as is `demo` if no folder is."""
    if argument is not None and option not in (None, argument):
        raise LingError(f"The model is given twice, as {argument} and as {option}. Give only one.")
    model = option if argument is None else argument
    return None if model == DEMO_NAME and not Path(DEMO_NAME, "config.json").exists() else model


def choose_rope_scaling(rope_scaling: str | None, hf_overrides: str | None) -> str | None:
    """Returns `--rope-scaling`, or the same from vLLM's `--hf-overrides`."""
    overrides = json_object("--hf-overrides", hf_overrides)
    if isinstance(inner := overrides.get("text_config"), dict):
        del overrides["text_config"]
        overrides |= inner
    given = [rope_scaling] if rope_scaling else []
    for key, value in overrides.items():
        if key not in ("rope_scaling", "rope_parameters"):
            raise LingError(
                f"--hf-overrides can set only rope_scaling, and not {key!r:.60}. Change that in a "
                "copy of config.json."
            )
        given.append(json.dumps(value))
    if len(given) > 1:
        raise LingError("The RoPE scaling is given twice. Give it only once.")
    return given[0] if given else rope_scaling


def choose_layout(
    layout: str | None,
    tp: int | None,
    dp: int | None,
    ep: bool,
    sp: int | None = None,
    cp: int | None = None,
    pp: int | None = None,
) -> str | None:
    """Returns `--layout`, or else the layout that vLLM's options for parallelism describe."""
    if (tp, dp, sp, cp, pp) == (None,) * 5 and not ep:
        return layout
    if layout is not None:
        raise LingError("--layout and vLLM's options for parallelism say the same. Give only one.")
    tp, dp, sp, cp = (1 if degree is None else degree for degree in (tp, dp, sp, cp))
    stages = "" if pp is None else f"pp={pp},"
    return f"{stages}dp={dp},sp={sp},tp={tp},ep={dp * sp * tp if ep else 1},cp={cp}"


def choose_drafts(drafts: int | None, speculative_config: str | None) -> int:
    """Returns the number of drafts from `--drafts` or from vLLM's `--speculative-config`."""
    if speculative_config is None:
        return drafts or 0
    if drafts is not None:
        raise LingError("--drafts and --speculative-config do not go together. Leave one out.")
    match parse_json(speculative_config, "--speculative-config"):
        case {"method": str(method), **rest} if method.endswith("mtp"):
            count = rest.pop("num_speculative_tokens", 1)
            if isinstance(count, int) and "model" not in rest:
                if rest:
                    note(f"Ignoring {', '.join(map(str, rest))} in --speculative-config.")
                return count
    raise LingError(
        '--speculative-config must be like {"method":"mtp","num_speculative_tokens":1}.'
    )


def parse_bytes(option: str, text: str) -> int:
    """Parses a size such as 65536, 500MB or 4GiB. Errors name the `option`."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmgt]i?|)b?", text.strip().lower())
    size = int(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not size:
        raise LingError(f"{option} is {text!r:.60}. Give a size, such as 65536, 500MB or 4GiB.")
    return size
