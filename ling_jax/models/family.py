"""What a model family gives: a config, a layer stack, its checkpoints' names and a chat format."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from flax import nnx

from ling_jax.chat.format import ChatFormat
from ling_jax.files import JsonObject
from ling_jax.images.processor import ImageProcessor
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import ModelConfig
from ling_jax.models.keys import ConfigKeys

AttributePath = tuple[str, ...]  # of a parameter, such as ("layers", "0", "mlp", "gate", "weight")
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Fusion:
    """Submodules whose weights are published as the rows of one tensor, as are their biases.

    Attributes:
        name: What the checkpoint calls the fused module.
        parts: The attributes of the submodules, in the order of their rows.
        groups: The rows form so many groups, such as heads. Each has its share of every part.
    """

    name: str
    parts: tuple[str, ...]
    groups: int = 1


@dataclass(frozen=True)
class TensorNames:
    """The map from a model's parameters to the tensors of its published checkpoints.

    A tensor's name is its parameter's attribute path behind `model.`, as transformers has it.
    Subclass this where a family needs more than `renames`.

    Attributes:
        renames: The checkpoint's word for each attribute whose name differs there.
        float32: The endings of the tensors that are published in float32, not bfloat16.
        stacks_experts: Float experts are published as two stacks, `gate_up_proj` and `down_proj`.
            This decides how they are saved. Either form is read.
    """

    renames: Mapping[str, str] = field(default_factory=dict)
    float32: tuple[str, ...] = ()
    stacks_experts: bool = False

    def name(self, path: AttributePath, model: CausalLM) -> str:
        """Returns a parameter's name. The MTP layer is stored as one more layer of the stack."""
        if path[0] == "mtp":
            path = ("layers", str(len(model.layers)), *path[1:])
        prefix = () if path[0] == "lm_head" else ("model",)
        return ".".join((*prefix, *(self.renames.get(part, part) for part in path)))

    def expert_name(self, stack: str, expert: int) -> str:
        """Returns the name of one expert's matrix, given the name of the whole stack."""
        experts, _, projection = stack.rpartition(".")
        return f"{experts}.{expert}.{projection}.weight"

    def alternative(self, name: str) -> str:
        """Returns the name to try when a checkpoint has no tensor called `name`."""
        return name

    def fusions(self, module: nnx.Module, model: CausalLM) -> tuple[Fusion, ...]:
        """Returns the sets of a module's submodules that are each published as one."""
        return ()

    def published_shape(self, path: AttributePath, shape: Shape, model: CausalLM) -> Shape:
        """Returns the shape in which a parameter is published. Any extra values are end padding."""
        return shape

    def skipped_prefixes(self, model: CausalLM) -> tuple[str, ...]:
        """Returns how the names begin of the tensors that the model has no use for."""
        return ()

    def skipped_tensors(self, model: CausalLM) -> Mapping[str, Shape]:
        """Lists those of them that the published checkpoint has, so that it can be counted."""
        return {}

    def tensors_of(
        self, build: Callable[[nnx.Rngs], nnx.Module], path: AttributePath, model: CausalLM
    ) -> dict[str, Shape]:
        """Lists the tensors that a module would have at `path`, without allocating them."""
        shapes: dict[str, Shape] = {}
        for parts, node in nnx.iter_graph(nnx.eval_shape(lambda: build(nnx.Rngs(0)))):
            if not isinstance(node, nnx.Param):
                continue
            name = self.name((*path, *map(str, parts)), model)
            shape = tuple(node.get_value().shape)
            if "experts" in parts:
                shapes |= {self.expert_name(name, n): shape[1:] for n in range(shape[0])}
            else:
                shapes[name] = shape
        return shapes

    def fit_config(self, config: Any, stored: Collection[str], origin: str) -> ModelConfig:
        """Returns the config without any optional part whose tensors are not among `stored`."""
        return config

    def is_quantised(self, path: AttributePath, model: CausalLM, release: str) -> bool:
        """Says whether a quantised release, such as `fp8`, packs one of the layers' matrices."""
        return True


@dataclass(frozen=True)
class Preset:
    """A published model whose config comes with the package.

    Attributes:
        hub_id: Its quantised releases add `-fp8` and the like to this.
        has_vendor_recipe: A plan's default workload is the vendor's recipe for this model.
        yarn_note: What a plan that stretches the context should say.
    """

    hub_id: str
    config_path: Path
    has_vendor_recipe: bool = False
    yarn_note: str | None = None


def _two_layers(raw: JsonObject, ranks: int) -> JsonObject:
    return {**raw, "num_hidden_layers": 2}


@dataclass(frozen=True, kw_only=True)
class Family:
    """A model family, for `register_model` or an entry point in the group `ling_jax.models`.

    Attributes:
        name: What messages call it.
        architectures: The values of `architectures` in config.json that it reads.
        parse_config: Reads a config.json into the family's subclass of ModelConfig.
        build: `build(config, rngs=rngs)` creates the model with fresh parameters.
        image_processor: `image_processor(config, keys)` reads preprocessor_config.json. A family
            whose models have a vision tower must give it.
        presets: Configs that `plan`, `tune` and `create_model` accept by a short name.
        shrink: `shrink(config_json, ranks)` gives a small model that so many ranks can split as
            they would the real one. Layouts are verified on it.
    """

    name: str
    architectures: tuple[str, ...]
    parse_config: Callable[[ConfigKeys], ModelConfig]
    build: Callable[..., CausalLM]
    tensors: TensorNames = field(default_factory=TensorNames)
    chat_format: ChatFormat = field(default_factory=ChatFormat)
    image_processor: Callable[..., ImageProcessor] | None = None
    presets: Mapping[str, Preset] = field(default_factory=dict)
    shrink: Callable[[JsonObject, int], JsonObject] = _two_layers
