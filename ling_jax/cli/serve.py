"""Defines the serve command. Options also take vLLM's names, where they mean the same."""

import re
from importlib.util import find_spec
from typing import Annotated

from ling_jax.cli.display import note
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
from ling_jax.errors import LingError
from ling_jax.files import parse_json
from ling_jax.llm import LLM
from ling_jax.server.settings import Settings

_model, _parallel, _engine, _http = map(panel, ("Model", "Layout, as in vLLM", "Engine", "HTTP"))
_UNITS = {"": 1} | {
    f"{prefix}{binary}": (1024 if binary else 1000) ** power
    for power, prefix in enumerate("kmgt", 1)
    for binary in ("", "i")
}


def serve(
    model: Annotated[str | None, _model(CHECKPOINT_HELP)] = None,
    backend: Annotated[str, _model("auto, cpu, xla, pallas or ascend.")] = "auto",
    dtype: Annotated[str, _model("bfloat16 or float32.")] = "bfloat16",
    quantize: Annotated[str | None, _model(QUANTIZE_HELP)] = None,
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
    sp: Annotated[
        int | None,
        _parallel("Ranks that split a prompt (sp).", "--prefill-context-parallel-size", "-pcp"),
    ] = None,
    cp: Annotated[
        int | None,
        _parallel("Ranks that split the cache (cp).", "--decode-context-parallel-size", "-dcp"),
    ] = None,
    ep: Annotated[
        bool, _parallel("Split the experts over all devices (ep).", "--enable-expert-parallel")
    ] = False,
    max_model_len: Annotated[int | None, _engine("The most tokens in a prompt and reply.")] = None,
    rope_scaling: Annotated[str | None, _model(ROPE_HELP)] = None,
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
    drafts: Annotated[int | None, _engine(DRAFTS_HELP)] = None,
    speculative_config: Annotated[str | None, _engine("--drafts, as vLLM's JSON.")] = None,
    warm_up: Annotated[bool, _engine("Compile every step before listening.", "--warm-up")] = False,
    host: Annotated[str, _http("The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _http("0 takes a free port.", min=0, max=65535)] = 8000,
    served_model_name: Annotated[
        str | None, _http("The name that clients ask for. By default, --model.")
    ] = None,
    api_key: Annotated[str | None, _http("Required on /v1.", envvar="LING_JAX_API_KEY")] = None,
    max_body_bytes: Annotated[str, _http("The largest request.")] = "16MiB",
    max_queue: Annotated[int, _http("The most sequences that wait.", min=0)] = Settings.max_queue,
    max_output_tokens: Annotated[int | None, _http("The longest reply.", min=1)] = None,
    shutdown_timeout: Annotated[
        int, _http("Seconds for requests to finish after SIGTERM.", min=1)
    ] = 600,
) -> None:
    """Serve a checkpoint through an OpenAI-compatible API."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise LingError('The server needs more packages. Run: pip install "ling-jax[serve]"')
    from ling_jax.server import run
    from ling_jax.server.service import Service

    for name, value in (("--api-key", api_key), ("--host", host)):
        if value is not None and not value.strip():  # as from a variable that was never set
            raise LingError(f"{name} is empty. Give one, or leave the option out.")
    settings = Settings(
        served_model_name or model or "demo",
        api_key,
        parse_bytes("--max-body-bytes", max_body_bytes),
        max_queue,
        max_output_tokens,
    )
    with run.reserve(host, port) as bound:
        llm = LLM(
            model,
            backend,
            dtype,
            choose_layout(layout, tp, dp, ep, sp, cp),
            quantize=quantize,
            device=device,
            chip=chip,
            max_model_len=max_model_len,
            rope_scaling=rope_scaling,
            max_num_seqs=max_num_seqs,
            prefill_chunk=prefill_chunk,
            drafts=choose_drafts(drafts, speculative_config),
            prefix_caching=enable_prefix_caching,
            cache_bytes=None if cache_bytes is None else parse_bytes("--cache-bytes", cache_bytes),
        )
        if model is None:
            note(DEMO_NOTICE)
        service = Service(llm, settings)
        if warm_up:
            note("Compiling every step.")
            service.engine.warm_up()
        server = run.make_server(service, shutdown_timeout)
        run.stop_on_signals(server)
        note(f"Serving {settings.model_name} at {run.listen(bound)}")
        run.run(server, service, bound)


def choose_layout(
    layout: str | None,
    tp: int | None,
    dp: int | None,
    ep: bool,
    sp: int | None = None,
    cp: int | None = None,
) -> str | None:
    """Returns `--layout`, or else the layout that vLLM's options for parallelism describe."""
    if (tp, dp, sp, cp) == (None,) * 4 and not ep:
        return layout
    if layout is not None:
        raise LingError("--layout and vLLM's options for parallelism say the same. Give only one.")
    tp, dp, sp, cp = (1 if degree is None else degree for degree in (tp, dp, sp, cp))
    return f"dp={dp},sp={sp},tp={tp},ep={dp * sp * tp if ep else 1},cp={cp}"


def choose_drafts(drafts: int | None, speculative_config: str | None) -> int:
    """Returns the number of drafts from `--drafts` or from vLLM's `--speculative-config`."""
    if speculative_config is None:
        return drafts or 0
    if drafts is not None:
        raise LingError("--drafts and --speculative-config do not go together. Leave one out.")
    match parse_json(speculative_config, "--speculative-config"):
        case {"method": str(method), **rest} if method.endswith("mtp"):
            count = rest.pop("num_speculative_tokens", 1)
            if isinstance(count, int) and not rest:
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
