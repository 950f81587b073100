"""Opens a checkpoint, or just a config, and exports its model."""

from dataclasses import dataclass
from pathlib import Path

import ascend_xla_backend as ascend
from ling_jax.checkpoint.load import load_checkpoint
from ling_jax.checkpoint.quantise import resolve_width
from ling_jax.errors import LingError
from ling_jax.exporter.folder import Check, write_model
from ling_jax.exporter.steps import Batches
from ling_jax.exporter.transcript import Transcript
from ling_jax.files import new_folder
from ling_jax.kernels.backend import dtype_name
from ling_jax.llm import loading
from ling_jax.llm.options import engine_limits
from ling_jax.llm.prompts import Conversation, PromptEncoder
from ling_jax.models.abstract import extents
from ling_jax.models.config import ModelConfig
from ling_jax.planner.inputs import check_layout, find_deployment
from ling_jax.planner.steps import deployed_model
from ling_jax.sampling import whole_number_up_to
from sharding import Layout

DEFAULT_PROMPT = "What is 12 + 30?"
DEFAULT_TOKEN_IDS = (1, 2, 3, 4, 5)  # for a checkpoint that has no tokenizer
MAX_CHECK_TOKENS = 256


@dataclass(frozen=True)
class Options:
    """What fixes an export's shapes. The arguments of `LLM` with the same names describe them."""

    layout: Layout
    chip: str | None
    rope_scaling: str | None
    max_model_len: int | None
    max_num_seqs: int
    prefill_chunk: int

    def __post_init__(self) -> None:
        if self.layout.pp > 1:
            raise LingError(
                f"An exported model is one library that every rank runs, so the layout "
                f"{self.layout} cannot be exported. Leave out pp and stages."
            )

    def batches(self, config: ModelConfig) -> Batches:
        limits = engine_limits(
            config,
            self.layout,
            max_model_len=self.max_model_len,
            max_num_seqs=self.max_num_seqs,
            prefill_chunk=self.prefill_chunk,
            drafts=0,
            prefix_caching=False,
            cache_bytes=None,
        )
        return Batches(self.layout, limits)


def export_model(
    source: str | None,
    out: Path,
    options: Options,
    dtype: str,
    quantize: str | None,
    prompt: str | None,
    check_tokens: int,
) -> Transcript | None:
    """Exports a checkpoint, or the demo, and returns the emulator's run of the check."""
    layout = options.layout
    width = resolve_width(quantize)
    whole_number_up_to("check_tokens", check_tokens, MAX_CHECK_TOKENS, least=0)
    chip = options.chip or layout.topology.chip
    with ascend.emulate(chip), new_folder(out, may_be_empty=True) as staged:
        checkpoint = loading.read_checkpoint(source, options.rope_scaling)
        layout.check(extents(checkpoint.config))
        batches = options.batches(checkpoint.config)
        described = loading.describe_on_devices(
            checkpoint.config, "ascend", dtype_name(dtype), layout
        )
        encoder = loading.prompt_encoder(checkpoint, described, batches.limits)
        check = _check(encoder, prompt, check_tokens) if check_tokens else None
        model = load_checkpoint(checkpoint.location, described, batches.cache_size, width)
        return write_model(staged, model, batches, checkpoint.assets.stop_ids, check)


def export_steps(source: str, out: Path, options: Options, weights: str | None) -> None:
    """Exports the library of a preset or a config, for weights in one of the planner's formats."""
    deployment = find_deployment(
        source, options.layout, options.chip, weights, options.rope_scaling
    )
    check_layout(deployment)
    config = deployment.config
    batches = options.batches(config)
    with ascend.emulate(deployment.chip), new_folder(out, may_be_empty=True) as staged:
        model = deployed_model(deployment)
        write_model(staged, model, batches, config.eos_token_ids, check=None, with_weights=False)


def _check(encoder: PromptEncoder, text: str | None, count: int) -> Check:
    prompt: object = DEFAULT_PROMPT if text is None else text
    if encoder.assets.template and encoder.assets.tokenizer:
        prompt = Conversation([{"role": "user", "content": prompt}])
    elif text is None and not encoder.assets.tokenizer:
        prompt = DEFAULT_TOKEN_IDS
    return Check(encoder.encode(prompt, reply_room=count), count)
