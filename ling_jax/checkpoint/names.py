"""Pairs each of a model's parameters with the checkpoint tensors that make it up."""

from dataclasses import dataclass
from typing import Any

from flax import nnx

from ling_jax.kernels.weight import Weight
from ling_jax.models.causal_lm import CausalLM
from ling_jax.models.family import AttributePath, TensorNames
from ling_jax.models.registry import family_of
from ling_jax.modules.parameters import Matrix, Usage, axes_of


@dataclass(frozen=True)
class Parameter:
    """One of a model's parameters, with the names that its family gives it."""

    variable: nnx.Variable[Any]
    path: AttributePath
    name: str
    naming: TensorNames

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


def part_name(matrix: str, suffix: str) -> str:
    """Returns the name of one of a matrix's tensors. A suffix with a dot belongs to its module."""
    return (matrix.removesuffix(".weight") if suffix.startswith(".") else matrix) + suffix


def parameters(model: CausalLM) -> list[Parameter]:
    """Lists a model's parameters in the order of their published names, with layers by number."""
    naming = family_of(model.config).tensors
    found = []
    for parts, variable in nnx.iter_graph(model):
        if isinstance(variable, nnx.Param):
            path = tuple(map(str, parts))
            found.append(Parameter(variable, path, naming.name(path, model), naming))

    def order(parameter: Parameter) -> list[str]:
        parts = parameter.name.removeprefix("model.").split(".")
        return [part.zfill(9) if part.isdecimal() else part for part in parts]

    return sorted(found, key=order)
