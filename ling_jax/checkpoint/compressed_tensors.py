"""Reads and writes what a compressed-tensors config says of the inputs of int8 matrices.

Its tensors alone do not tell W8A8 from int8 weights with float inputs.
"""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from pydantic import JsonValue

from ling_jax.checkpoint.formats import InputScheme
from ling_jax.checkpoint.names import part_name, stored_parameters
from ling_jax.checkpoint.packed import CentredInt4, PackedTensor
from ling_jax.checkpoint.stored import StoredTensor, Tensors
from ling_jax.checkpoint.w8a8 import INPUT_SCALE, INPUT_ZERO_POINT, W8A8Tensor
from ling_jax.checkpoint.weights import common_packing, stored_names
from ling_jax.errors import LingError
from ling_jax.files import JsonObject
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.config import text_settings
from ling_jax.models.keys import ConfigKeys

logger = logging.getLogger(__name__)
# Gives a module's scheme by its name, or None if its inputs stay floats.
Schemes: TypeAlias = Callable[[str], InputScheme | None]
_PRESETS = {"W8A8": InputScheme(), "INT8": InputScheme(), "W8A16": None}
_FUSED_ROTATIONS = ("weight_input", "weight_output")


@dataclass(frozen=True)
class _Group:
    """One of `config_groups`, whose weights are int8."""

    targets: list[str]
    scheme: InputScheme | None


def declared_schemes(config: JsonObject, origin: str) -> Schemes:
    """Reads the schemes in a config.json, or refuses those that cannot be computed."""
    declared = text_settings(config).get("quantization_config")
    keys = ConfigKeys(declared if isinstance(declared, dict) else {}, origin)
    _refuse_rotations(keys)
    groups = list(_int8_groups(keys))
    schemes = {group.scheme for group in groups} or {None}
    if len(schemes) > 1:
        return partial(_match, groups, origin)
    [scheme] = schemes
    return lambda _: scheme


def _refuse_rotations(keys: ConfigKeys) -> None:
    """Refuses a transform, such as SpinQuant's, that is not already fused into the weights."""
    transforms = _inner(_inner(keys, "transform_config"), "config_groups")
    for name in transforms.values:
        uses = _inner(transforms, name).get("apply", [])
        for use in uses if isinstance(uses, list) else [uses]:
            if not isinstance(use, dict) or use.get("location") not in _FUSED_ROTATIONS:
                raise LingError(
                    f"{keys.origin}: `transform_config` rotates activations at run time, in "
                    f"{name:.40}, which is not supported. Quantise the model without that."
                )


def _int8_groups(keys: ConfigKeys) -> Iterator[_Group]:
    groups = _inner(keys, "config_groups")
    for name, group in groups.values.items():
        if isinstance(group, list):  # the targets of a preset
            if name.upper() in _PRESETS:
                yield _Group([str(target) for target in group], _PRESETS[name.upper()])
            continue
        settings = _inner(groups, name)
        weights = _inner(settings, "weights")
        if weights.get("type", "int") != "int" or weights.get("num_bits", 8) != 8:
            continue
        targets = settings.get("targets", [])
        if not isinstance(targets, list):
            settings.refuse("targets", "a list")
        inputs = _inner(settings, "input_activations")
        yield _Group(
            [str(target) for target in targets], _scheme(inputs) if inputs.values else None
        )


def _scheme(inputs: ConfigKeys) -> InputScheme:
    is_static = not inputs.flag("dynamic")
    required = {"type": "int", "num_bits": 8, "strategy": "tensor" if is_static else "token"}
    inputs.require(required, f"the only {'static' if is_static else 'dynamic'} W8A8 that is read")
    return InputScheme(is_static, inputs.with_defaults(symmetric=True).flag("symmetric"))


def _inner(keys: ConfigKeys, key: str) -> ConfigKeys:
    values = keys.get(key, {})
    if not isinstance(values, dict):
        keys.refuse(key, "an object")
    return ConfigKeys(values, f"{keys.origin}, in {key:.40}")


def _match(groups: list[_Group], origin: str, module: str) -> InputScheme | None:
    """Returns the scheme of the closest target: a name, then a pattern, and then a class."""

    def is_pattern_of(target: str) -> bool:
        try:
            return target.startswith("re:") and bool(re.match(target.removeprefix("re:"), module))
        except re.error as error:
            raise LingError(f"{origin}: the target {target!r:.80} is invalid: {error}.") from None

    for matches in (module.__eq__, is_pattern_of, "Linear".__eq__):
        for group in groups:
            if any(map(matches, group.targets)):
                return group.scheme
    return None


def with_quantised_inputs(
    model: CausalLM, tensors: Tensors, schemes: Schemes
) -> dict[str, StoredTensor]:
    """Returns the tensors, with each W8A8 matrix and its static scale as one `W8A8Tensor`."""
    found = dict(tensors)
    has_static_scales = any(name.endswith(INPUT_SCALE) for name in tensors)
    is_incomplete = False
    for parameter in stored_parameters(model):
        if parameter.path[0] == "embed_tokens":
            continue
        # A stack that is stored whole goes by the name of its first expert.
        for name, published in zip(
            stored_names(parameter, tensors), parameter.tensor_names, strict=False
        ):
            weights = tensors.get(name)
            if not (isinstance(weights, PackedTensor) and weights.format == "int8"):
                continue
            if isinstance(weights, CentredInt4):
                continue
            scheme = schemes((name if name.endswith(".weight") else published).rpartition(".")[0])
            if scheme and scheme.is_static and not has_static_scales:
                is_incomplete = True
            elif scheme:
                found[name] = _take_inputs(weights, scheme, found)
    if is_incomplete:  # as in what `convert` wrote in release 0.1.0
        logger.warning("The config's static input scales are not stored, so inputs stay floats.")
    return found


def _take_inputs(
    weights: PackedTensor, scheme: InputScheme, tensors: dict[str, StoredTensor]
) -> W8A8Tensor:
    """Makes a W8A8 matrix, and removes its inputs' tensors from `tensors`."""
    names = [part_name(weights.name, suffix) for suffix in (INPUT_SCALE, INPUT_ZERO_POINT)]
    if not scheme.is_static:
        return W8A8Tensor.of(weights, scheme)
    if scheme.is_symmetric:
        zeros = tensors.pop(names.pop(), None)
        if zeros and zeros.read_flat().any():
            raise LingError(
                f"{zeros.where} is not zero, but config.json says that inputs are symmetric. "
                "Check that the config belongs to these weights."
            )
    if missing := [name for name in names if name not in tensors]:
        raise LingError(
            f"{weights.where} is static W8A8, but there is no tensor {missing[0]}. Check that "
            "the download is whole, and that the config belongs to these weights."
        )
    return W8A8Tensor.of(weights, scheme, *map(tensors.pop, names))


def describe_w8a8(model: CausalLM, tensors: Tensors) -> JsonObject:
    """Returns `config_groups` and `ignore`, for the W8A8 matrices that `convert` will write."""
    modules: dict[InputScheme | None, list[str]] = {}
    ignored: list[str] = ["lm_head"] if model.config.tie_word_embeddings else []
    for parameter in stored_parameters(model):
        if len(parameter.tensor_shape) != 2 or parameter.path[0] == "embed_tokens":
            continue
        names = [name.removesuffix(".weight") for name in parameter.tensor_names]
        packed = common_packing(parameter, tensors)
        if packed and packed.format in ("w8a8", "int8"):
            scheme = packed.scheme if isinstance(packed, W8A8Tensor) else None
            modules.setdefault(scheme, []).extend(names)
        elif not packed:
            ignored += names
    # Naming every expert would make the config huge, so the largest group goes by its class.
    largest = max(modules.values(), key=len, default=None)
    groups = {
        f"group_{number}": _describe_group(scheme, ["Linear"] if names is largest else names)
        for number, (scheme, names) in enumerate(modules.items())
    }
    return {"config_groups": groups, "ignore": [*ignored]}


def _describe_group(scheme: InputScheme | None, targets: list[str]) -> JsonValue:
    inputs = None
    if scheme:
        strategy = "tensor" if scheme.is_static else "token"
        inputs = _int8(strategy, scheme.is_symmetric)
    return {"targets": [*targets], "weights": _int8("channel"), "input_activations": inputs}


def _int8(strategy: str, is_symmetric: bool = True) -> JsonValue:
    return {
        "type": "int",
        "num_bits": 8,
        "strategy": strategy,
        "symmetric": is_symmetric,
        "dynamic": strategy == "token",
    }
