"""Defines the generate command."""

import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, TypeVar

import typer

import ascend_xla_backend as ascend
from ling_jax import self_check as checks
from ling_jax.cli.display import (
    OutputFormat,
    note,
    require_success,
    show_reply,
    show_speed,
    silence_native_output,
    write_json,
)
from ling_jax.cli.interactive import chat
from ling_jax.cli.jobs import (
    Job,
    PromptOptions,
    parse_token_ids,
    read_jobs,
    read_standard_input,
    read_tools,
)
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
from ling_jax.images.reading import open_images
from ling_jax.llm import LLM
from ling_jax.llm.prompts import Thinking
from ling_jax.sampling import SamplingParams
from sharding.hosts import DEFAULT_TIMEOUT

DEMO_NOTICE = (
    "This is the bundled demo model, not Ling-3.0. It can add two-digit numbers, call two tools "
    "and recall a fact from its prompt.\n"
    "For a real model, pass --model inclusionAI/Ling-3.0-tiny, or the much smaller "
    "HuggingFaceTB/SmolLM2-135M-Instruct."
)


_model, _input, _sampling, _output = map(panel, ("Model", "Prompt", "Sampling", "Output"))
_hosts = panel("Several hosts")
_T = TypeVar("_T")


def generate(
    context: typer.Context,
    prompt: Annotated[
        str | None,
        typer.Argument(help="What to ask. Without it, standard input is read or a chat starts."),
    ] = None,
    model: Annotated[str | None, _model(CHECKPOINT_HELP)] = None,
    backend: Annotated[str, _model("auto, cpu, xla, pallas or ascend.")] = "auto",
    dtype: Annotated[str, _model("bfloat16 or float32.")] = "bfloat16",
    quantize: Annotated[str | None, _model(QUANTIZE_HELP)] = None,
    layout: Annotated[str | None, _model(f"{LAYOUT_HELP} By default, one device.")] = None,
    device: Annotated[str, _model(DEVICE_HELP)] = "emulator",
    chip: Annotated[str | None, _model(CHIP_HELP)] = None,
    max_model_len: Annotated[int | None, _model("The most tokens in a prompt and reply.")] = None,
    rope_scaling: Annotated[str | None, _model(ROPE_HELP)] = None,
    max_num_seqs: Annotated[int, _model("The most prompts that run together.")] = 16,
    prefill_chunk: Annotated[int, _model("The most prompt tokens in one step.")] = 512,
    drafts: Annotated[int, _model(DRAFTS_HELP)] = 0,
    self_check: Annotated[bool, _model("Test these weights, and stop.", "--self-check")] = False,
    file: Annotated[Path | None, _input("Prompts, as text, CSV, JSON or JSON Lines.")] = None,
    token_ids: Annotated[str | None, _input("The prompt as ids, such as 5,17,42.")] = None,
    image: Annotated[list[Path] | None, _input("A PNG, JPEG or WebP file. Repeatable.")] = None,
    interactive: Annotated[bool, _input("Chat, turn by turn.", "--interactive", "-i")] = False,
    raw: Annotated[bool, _input("Continue the text, with no chat template.", "--raw")] = False,
    thinking: Annotated[bool, _input("Reason before answering, as most models do.")] = True,
    reasoning_effort: Annotated[str | None, _input("none, or a level from low to max.")] = None,
    system: Annotated[str | None, _input("A system message.")] = None,
    tools: Annotated[Path | None, _input("A JSON list of tools that the model may call.")] = None,
    max_tokens: Annotated[int, _sampling("The longest reply, reasoning included.")] = 4096,
    temperature: Annotated[float | None, _sampling("0 is greedy. By default, the model's.")] = None,
    top_p: Annotated[float | None, _sampling("Keep the tokens that reach this share.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many tokens; 0 keeps all.")] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("Text that ends the reply. Repeatable.")] = None,
    as_json: Annotated[bool, _output("Print a line of JSON for each reply.", "--json")] = False,
    output_ids: Annotated[bool, _output("Print token ids, not text.", "--output-ids")] = False,
    coordinator: Annotated[str | None, _hosts("The host:port at which process 0 listens.")] = None,
    num_processes: Annotated[int | None, _hosts("How many run this same command.")] = None,
    process_id: Annotated[int | None, _hosts("This process's number, from 0.")] = None,
    peer_timeout: Annotated[
        float, _hosts("Seconds to wait for a process that is missing or silent.")
    ] = DEFAULT_TIMEOUT,
) -> None:
    """Generate text from a checkpoint."""
    has_prompt = prompt is not None
    _at_most_one(a_prompt=has_prompt, file=file, token_ids=token_ids, self_check=self_check)
    _at_most_one(interactive=interactive, file=file, token_ids=token_ids, self_check=self_check)
    no_input = not (has_prompt or file or token_ids is not None or self_check)
    interactive = interactive or (no_input and bool(sys.stdin) and sys.stdin.isatty())
    for name, value in (("interactive", interactive), ("system", system), ("tools", tools)):
        _at_most_one(raw=raw, **{name: value})
    for name, value in (("system", system), ("tools", tools)):
        _at_most_one(token_ids=token_ids, **{name: value})
    _at_most_one(image=image, file=file, self_check=self_check)
    _at_most_one(interactive=interactive, coordinator=coordinator)

    params = SamplingParams(
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        seed=seed,
        max_tokens=max_tokens,
        stop=stop or (),
    )
    source = context.get_parameter_source("thinking")
    options = PromptOptions(
        params,
        raw,
        system,
        read_tools(tools) if tools else None,
        Thinking.MODEL_DEFAULT if source and source.name == "DEFAULT" else thinking,
        reasoning_effort,
    )
    options = replace(options, images=open_images(image or []))
    jobs = [] if interactive or self_check else _jobs(prompt, file, token_ids, options)
    checked = [options.job(prompt or "?")] if interactive and image else jobs
    if coordinator:
        silence_native_output()
    llm = LLM(
        model,
        backend,
        dtype,
        layout,
        quantize=quantize,
        device=device,
        chip=chip,
        max_model_len=max_model_len,
        rope_scaling=rope_scaling,
        max_num_seqs=min(max_num_seqs, max(len(jobs), 1)),
        prefill_chunk=prefill_chunk,
        drafts=drafts,
        prefix_caching=interactive,  # each turn begins with the last
        coordinator=coordinator,
        num_processes=num_processes,
        process_id=process_id,
        peer_timeout=peer_timeout,
        _before_loading=lambda encode: _each(checked, lambda job: encode(job.prompt)),
        _log_steps=as_json,
    )
    if model is None:
        note(DEMO_NOTICE)
    output_format: OutputFormat = "ids" if output_ids else "text"
    if as_json:
        output_format = "json"
    if self_check:
        _self_check(llm, as_json, is_demo=model is None)
    elif interactive:
        chat(llm, options, output_format, prompt)
    else:
        _run(llm, jobs, output_format)
    if llm.backend == "ascend" and device == "emulator":
        _show_kernels()


def _at_most_one(**options: object) -> None:
    """Refuses options that exclude one another, if more than one was given."""
    given = [name for name, value in options.items() if value is not None and value is not False]
    names = ["a prompt" if name == "a_prompt" else f"--{name.replace('_', '-')}" for name in given]
    if len(names) > 1:
        raise LingError(f"{names[0]} and {names[1]} do not go together. Leave one out.")


def _jobs(
    prompt: str | None, file: Path | None, token_ids: str | None, options: PromptOptions
) -> list[Job]:
    if file:
        return read_jobs(file, options)
    if token_ids is not None:
        return [Job(options.raw_prompt(parse_token_ids(token_ids)), options.params)]
    return [options.job(read_standard_input() if prompt in (None, "-") else prompt)]


def _each(jobs: list[Job], action: Callable[[Job], _T]) -> list[_T]:
    """Applies `action` to every job. A refusal names the line of the file that caused it."""
    results = []
    for job in jobs:
        try:
            results.append(action(job))
        except LingError as error:
            raise LingError(f"{job.origin}: {error}" if job.origin else str(error)) from None
    return results


def _run(llm: LLM, jobs: list[Job], output_format: OutputFormat) -> None:
    """Runs the jobs as one batch, and writes their replies in order."""
    started = time.perf_counter()
    streams = _each(jobs, lambda job: llm.stream(job.prompt, job.params))
    outputs = [
        show_reply(stream, job.params, output_format, job.id)
        for job, stream in zip(jobs, streams, strict=True)
    ]
    show_speed(outputs, llm.compile_seconds, time.perf_counter() - started)
    require_success(outputs)


def _self_check(llm: LLM, as_json: bool, is_demo: bool) -> None:
    """Runs and reports the self-check, and raises a `LingError` if it fails."""
    result = checks.self_check(llm)
    passed = result.cache_passed and (result.perplexity_passed or is_demo)
    verdict = {True: "pass", False: "FAIL"}
    if as_json:
        figures = {key: x if math.isfinite(x) else None for key, x in asdict(result).items()}
        write_json(figures | {"passed": passed})
    else:
        judged = (
            "not judged: the demo was never taught prose"
            if is_demo
            else verdict[result.perplexity_passed]
        )
        print(
            f"Perplexity on {result.tokens} tokens of English: {result.perplexity:,.2f} "
            f"(limit {checks.MAX_PERPLEXITY:g}): {judged}\n"
            f"Cached decoding against a full pass: relative error {result.cache_error:.1e} "
            f"(limit {checks.MAX_CACHE_ERROR[llm.dtype]:g}): {verdict[result.cache_passed]}"
        )
    if not passed:
        raise LingError(
            "The self-check failed. If these are the published weights, whole, please report it "
            "with their config.json."
        )


def _show_kernels() -> None:
    """Reports how often each written kernel ran on the emulator."""
    launches = sorted(ascend.launches().items())
    written = [(key, n) for key, n in launches if not re.search("^fused_|__", key[0])]
    for chip in sorted({chip for (_, chip), _ in written}):
        counts = ", ".join(f"{name} x {n:,}" for (name, on), n in written if on == chip)
        note(f"Ran on the emulated Ascend {chip}: {counts}, and generated kernels between them.")
