"""Defines and checks a plan's inputs: a model on some hardware, and the work that it is given."""

from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import JsonValue

import ascend_xla_backend as ascend
from ascend_xla_backend.chip import find_chip
from ling_jax.chat.schema import lookup
from ling_jax.checkpoint.location import find_config
from ling_jax.errors import LingError
from ling_jax.kernels.library import GROUP
from ling_jax.kernels.rows import MAX_DECODE_TOKENS
from ling_jax.models.abstract import abstract_model, extents
from ling_jax.models.config import ModelConfig, text_settings, with_rope_scaling
from ling_jax.models.family import Preset
from ling_jax.models.registry import parse_config, presets
from ling_jax.planner.formats import FORMATS, block_extents
from ling_jax.planner.stacks import Stack, find_stack
from ling_jax.sampling import whole_number_up_to
from sharding import Layout
from sharding.layout import Extent
from sharding.topology import Mode

MAX_BATCHED_TOKENS = 65536
MAX_CONCURRENCY = 4096
MAX_ROUTING_SKEW = 2
MAX_DRAFTS = MAX_DECODE_TOKENS - 1


@dataclass(frozen=True)
class Deployment:
    """A model, the format of its weights, the hardware that it lies on, and what serves it."""

    model: str  # as a launch command would name it
    config: ModelConfig
    weights: str
    layout: Layout
    chip: ascend.Chip
    stack: Stack = field(default_factory=find_stack)
    is_quantised: bool = field(default=False, compare=False)  # as its config says

    @property
    def mode(self) -> Mode:
        """What its collectives cost."""
        return self.stack.mode_on(self.layout.topology)

    @property
    def as_compiled(self) -> "Deployment":
        """The deployment whose steps are compiled for this one: all its layers, on one stage."""
        return replace(self, layout=self.layout.of_one_stage, stack=find_stack())

    @property
    def extents(self) -> list[Extent]:
        """The sizes that a layout must divide, including those of quantised blocks."""
        own = extents(self.config)
        return [*own, *block_extents(own, FORMATS[self.weights])]

    @property
    def has_experts(self) -> bool:
        """Whether the model is a mixture of experts."""
        return any(extent.axis == "experts" for extent in self.extents)

    @property
    def preset(self) -> Preset | None:
        """The bundled preset of this model, if it has one."""
        return next((x for x in presets().values() if x.hub_id == self.model), None)


@dataclass(frozen=True)
class Workload:
    """The work that a deployment is given. The defaults are those of the vendor's recipe.

    Attributes:
        context: The tokens that each sequence holds. Decoding is timed at this length.
        concurrency: The sequences that run together, over all replicas.
        batched_tokens: The most tokens in one step of a replica.
        drafts: The tokens that the MTP layer proposes for each step. With 0 it is not loaded.
        prompt: The length of the prompt whose first token is timed; by default the context.
        acceptance: The assumed chance that a draft is accepted, if those before it were.
        memory_share: The share of a device's memory that may be used.
        overlap: Whether collectives run beside whatever work does not depend on them.
        routing_skew: The nth most popular expert is chosen in proportion to n to the minus this.
    """

    context: int = 131072
    concurrency: int = 32
    batched_tokens: int = 65536
    drafts: int = 1
    prompt: int | None = None
    acceptance: float = 0.8
    memory_share: float = 0.85
    overlap: bool = False
    routing_skew: float = 0.0

    @property
    def prompt_tokens(self) -> int:
        """The length of the prompt, which by default is the context."""
        return self.context if self.prompt is None else self.prompt

    @property
    def tokens_per_step(self) -> float:
        """The tokens that a sequence can expect from a decode step, with its drafts."""
        return sum(self.acceptance**accepted for accepted in range(self.drafts + 1))

    def sequences(self, layout: Layout) -> int:
        """Returns the number of sequences on the fullest replica."""
        return -(-self.concurrency // layout.dp)


def find_deployment(
    model: str,
    layout: Layout,
    chip: str | None = None,
    weights: str | None = None,
    rope_scaling: str | None = None,
) -> Deployment:
    """Reads a model's config, as `find_config` does. By default the chip is the layout's."""
    name, nested, _ = find_config(model)
    raw = dict(text_settings(nested))
    quantisation = raw.pop("quantization_config", None)
    weights = {"bf16": "bfloat16", "mxfp4": "fp4"}.get(weights or "", weights)
    weights = weights or _declared_format(quantisation)
    if weights not in FORMATS:
        raise LingError(f"The weight format is {weights!r:.60}. Choose {', '.join(FORMATS)}.")
    config = parse_config(with_rope_scaling(raw, rope_scaling), model)
    found = find_chip(chip or layout.topology.chip)
    return Deployment(name, config, weights, layout, found, is_quantised=bool(quantisation))


def workload_for(config: ModelConfig, **given: Any) -> Workload:
    """Returns a workload whose unset options follow the recipe, as far as the model allows."""
    recipe = Workload()
    allowed = replace(
        recipe,
        context=min(recipe.context, config.context_length),
        drafts=min(recipe.drafts, config.num_nextn_predict_layers),
    )
    return replace(allowed, **{key: value for key, value in given.items() if value is not None})


def check_layout(deployment: Deployment) -> None:
    """Refuses a layout that does not suit the model, or that cannot run on Ascend."""
    if deployment.layout.partitioner == "auto":
        raise LingError(
            "partitioner=auto runs only on the xla backend, so it has no Ascend plan. Leave it "
            "out, or compare the partitioners with scripts/sharding_experiments.py --collectives."
        )
    deployment.layout.check(deployment.extents)
    if deployment.layout.pp > 1:
        deployment.layout.stage_layers(len(abstract_model(deployment.config).layers))


def check_inputs(deployment: Deployment, workload: Workload) -> None:
    """Refuses a layout or a workload that cannot be planned for this model."""
    config = deployment.config
    check_layout(deployment)
    stretching = ", the model's own. --rope-scaling stretches that"
    whole_number_up_to("context", workload.context, config.context_length, stretching)
    whole_number_up_to("prompt", workload.prompt_tokens, workload.context, ", the context")
    whole_number_up_to("concurrency", workload.concurrency, MAX_CONCURRENCY)
    whole_number_up_to("batched tokens", workload.batched_tokens, MAX_BATCHED_TOKENS)
    whole_number_up_to("drafts", workload.drafts, MAX_DRAFTS, least=0)
    if workload.drafts and not config.num_nextn_predict_layers:
        raise LingError(f"{deployment.model} {config.why_no_mtp}, so it cannot draft. Ask for 0.")
    if workload.drafts >= workload.context:
        raise LingError(f"A context of {workload.context} has no room for drafts. Lengthen it.")
    if not 0 <= workload.acceptance <= 1:
        raise LingError(f"acceptance is {workload.acceptance}, but it must be from 0 to 1.")
    if not 0 < workload.memory_share <= 1:
        raise LingError(f"memory share is {workload.memory_share}. Give more than 0, up to 1.")
    if not 0 <= workload.routing_skew <= MAX_ROUTING_SKEW:
        raise LingError(f"routing skew is {workload.routing_skew}. Give 0 to {MAX_ROUTING_SKEW}.")
    decoded = workload.sequences(deployment.layout) * (1 + workload.drafts)
    if decoded > workload.batched_tokens:
        raise LingError(
            f"A decode step would hold {decoded:,} tokens, more than the "
            f"{workload.batched_tokens:,} batched tokens. Raise those, or lower the concurrency."
        )


def _declared_format(quantisation: JsonValue) -> str:
    """Returns the weight format that a config's `quantization_config` describes."""
    if not isinstance(quantisation, dict):
        return "bfloat16"
    if quantisation.get("routed_experts_quant_method") == "mxfp4":
        return "fp4"
    method = str(quantisation.get("quant_method"))
    if method != "compressed-tensors":
        return method
    # That method also covers 8-bit formats. A config that lists no groups is Ling's INT4 release.
    groups = lookup(quantisation, "config_groups")
    listed = list(groups.values()) if isinstance(groups, dict) else []
    schemes = [lookup(x, "weights") for x in listed]
    kinds = {f"{lookup(x, 'type') or 'int'}{lookup(x, 'num_bits')}" for x in schemes}
    if kinds == {"int8"} and all(lookup(x, "input_activations") for x in listed):
        return "w8a8"
    if kinds == {"float4"} and all(lookup(x, "group_size") == GROUP for x in schemes):
        return "fp4"
    return "int4" if kinds <= {"int4"} else f"compressed-tensors {' and '.join(sorted(kinds))}"
