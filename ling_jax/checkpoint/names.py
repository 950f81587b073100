"""Pairs each of a model's parameters with the checkpoint tensors that make it up."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

from ling_jax.kernels.weight import Weight
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, Fusion, Shape, TensorNames
from ling_jax.models.registry import family_of
from ling_jax.modules.parameters import Matrix, Usage, axes_of


@dataclass(frozen=True)
class FusedRows:
    """The rows of a fused tensor that are one parameter: `count` from `first`, in every group."""

    tensor: str
    first: int
    count: int
    stride: int  # the rows in a group
    groups: int

    def of(self, fused: np.ndarray) -> np.ndarray:
        """Returns these rows of the whole tensor, as a writable view [groups, count, ...]."""
        grouped = fused.reshape(self.groups, self.stride, *fused.shape[1:])
        return grouped[:, self.first : self.first + self.count]


@dataclass(frozen=True)
class Parameter:
    """One of a model's parameters, with the names that its family gives it.

    Attributes:
        published_shape: Its own shape, unless checkpoints reshape or pad it.
        rows: Where it lies in a fused tensor, if it is not published by itself.
    """

    variable: nnx.Variable[Any]
    path: AttributePath
    name: str
    naming: TensorNames
    published_shape: Shape
    rows: FusedRows | None = None

    @property
    def value(self) -> Any:
        """A Weight if it is a matrix, or else an array."""
        variable = self.variable
        return variable.as_weight() if isinstance(variable, Matrix) else variable.get_value()

    @property
    def array(self) -> Any:
        """Its data, or only its shape if the model is not loaded."""
        value = self.variable.get_value()
        return value.data if isinstance(value, Weight) else value

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its values, however they are packed."""
        return tuple(self.variable.get_value().shape)

    @property
    def axes(self) -> tuple[str | None, ...]:
        """The logical axis name of each dimension."""
        return axes_of(self.variable)

    @property
    def usage(self) -> Usage | None:
        """How it is read, if it is a matrix that kernels open."""
        return self.variable.usage if isinstance(self.variable, Matrix) else None

    @property
    def is_stack(self) -> bool:
        """Whether it stacks matrices that are published one by one, as the experts' are."""
        return self.usage is not None and len(self.shape) == 3

    @property
    def tensor_names(self) -> tuple[str, ...]:
        """The published tensors: one of its own name, or one for each expert of a stack."""
        if not self.is_stack:
            return (self.name,)
        return tuple(self.naming.expert_name(self.name, n) for n in range(self.shape[0]))

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        """The shape of each of its published tensors."""
        return self.shape[1:] if self.is_stack else self.shape

    @property
    def published_dtype(self) -> str:
        """The safetensors name of the type in which releases store it."""
        return "F32" if self.name.endswith(self.naming.float32) else "BF16"

    def fill(self, value: Any) -> None:
        """Sets its value to a float array or a `Weight`, which may hold only shapes."""
        if self.usage and not isinstance(value, Weight) and value.dtype == "uint16":
            value = Weight(value, format="bfloat16", axes=self.axes)
        elif isinstance(value, Weight) and value.is_plain and value.data.dtype != "uint16":
            value = value.data
        self.variable.set_value(value)


@dataclass(frozen=True)
class FusedParameter(Parameter):
    """Parameters that are published as one tensor. It is typed and quantised as the first is."""

    parts: tuple[Parameter, ...] = ()

    @property
    def shape(self) -> Shape:
        return self.published_shape


def part_name(matrix: str, suffix: str) -> str:
    """Returns the name of one of a matrix's tensors. A suffix with a dot belongs to its module."""
    return (matrix.removesuffix(".weight") if suffix.startswith(".") else matrix) + suffix


def parameters(model: CausalLM) -> list[Parameter]:
    """Lists a model's parameters in the order of their published names, with layers by number."""
    naming = family_of(model.config).tensors
    nodes = {tuple(map(str, parts)): node for parts, node in nnx.iter_graph(model)}
    fused: dict[AttributePath, FusedRows] = {}
    for path, module in nodes.items():
        for fusion in naming.fusions(module, model) if isinstance(module, nnx.Module) else ():
            fused.update(_fused_rows(model, path, module, fusion))
    found = []
    for path, variable in nodes.items():
        if isinstance(variable, nnx.Param):
            name = naming.name(path, model)
            shape = naming.published_shape(path, tuple(variable.get_value().shape), model)
            found.append(Parameter(variable, path, name, naming, shape, fused.get(path)))

    def order(parameter: Parameter) -> list[str]:
        parts = parameter.name.removeprefix("model.").split(".")
        return [part.zfill(9) if part.isdecimal() else part for part in parts]

    return sorted(found, key=order)


def _fused_rows(
    model: CausalLM, path: AttributePath, module: nnx.Module, fusion: Fusion
) -> Iterator[tuple[AttributePath, FusedRows]]:
    """Yields the path and the rows of each weight and bias that a fusion may hold."""
    naming = family_of(model.config).tensors
    weights = [getattr(module, part).weight.get_value() for part in fusion.parts]
    counts = [weight.shape[0] // fusion.groups for weight in weights]
    for leaf in ("weight", "bias"):
        tensor = naming.name((*path, fusion.name, leaf), model)
        for number, part in enumerate(fusion.parts):
            first = sum(counts[:number])
            rows = FusedRows(tensor, first, counts[number], sum(counts), fusion.groups)
            yield (*path, part, leaf), rows


def stored_parameters(model: CausalLM) -> list[Parameter]:
    """Lists a model's parameters as a checkpoint holds them, with the parts of a fusion as one."""
    by_tensor: dict[str, list[Parameter]] = {}
    for parameter in parameters(model):
        name = parameter.rows.tensor if parameter.rows else parameter.name
        by_tensor.setdefault(name, []).append(parameter)
    found: list[Parameter] = []
    for name, parts in by_tensor.items():
        first = parts[0]
        if first.rows:
            shape = first.rows.stride * first.rows.groups, *first.shape[1:]
            described = first.variable, first.path, name, first.naming, shape
            found.append(FusedParameter(*described, parts=tuple(parts)))
        else:
            found.append(first)
    return found


def published_shapes(model: CausalLM) -> dict[str, Shape]:
    """Lists the tensors of a model's published checkpoint, with those that loading skips."""
    naming = family_of(model.config).tensors
    shapes: dict[str, Shape] = {}
    for parameter in stored_parameters(model):
        if not parameter.is_stack:
            shapes[parameter.name] = parameter.published_shape
        elif not naming.stacks_experts:
            shapes |= dict.fromkeys(parameter.tensor_names, parameter.tensor_shape)
        else:
            name = stack_name(parameter)
            experts, rows, columns = parameter.shape
            shapes[name] = experts, rows if name == parameter.name else 2 * rows, columns
    return shapes | dict(naming.skipped_tensors(model))


def stack_name(parameter: Parameter) -> str:
    """Returns the tensor that holds a stack, where experts are published stacked."""
    experts, _, projection = parameter.name.rpartition(".")
    return f"{experts}.gate_up_proj" if projection in ("gate_proj", "up_proj") else parameter.name
