"""Which checkpoint tensors make up each of the model's parameters."""

from dataclasses import dataclass, replace
from typing import Any

from flax import nnx

from ling_jax.kernels.weight import Format, Weight
from ling_jax.model import Ling

_PUBLISHED_AS_FLOAT32 = ("A_log", "dt_bias", "expert_bias")


@dataclass(frozen=True)
class Parameter:
    variable: nnx.Variable[Any]
    name: str
    tensor_names: tuple[str, ...]  # as published: its name, or one for each expert of a stack
    tensor_shape: tuple[int, ...]

    @property
    def array(self) -> Any:
        """Its data, or only its shape if the model is not loaded."""
        value = self.variable.get_value()
        return value.data if isinstance(value, Weight) else value

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its values, however they are packed."""
        return tuple(self.variable.get_value().shape)

    @property
    def axes(self) -> tuple[str | None, ...]:
        value = self.variable.get_value()
        return value.axes if isinstance(value, Weight) else tuple(self.variable.axes)

    @property
    def published_dtype(self) -> str:
        return "F32" if self.name.endswith(_PUBLISHED_AS_FLOAT32) else "BF16"

    def fill(self, array: Any) -> None:
        """Gives it its float data or a whole Weight, or the shapes that those would have."""
        value = self.variable.get_value()
        if isinstance(value, Weight) and not isinstance(array, Weight):
            held: Format = "float32" if array.dtype == "float32" else "bfloat16"
            array = replace(value, data=array, format=held)
        self.variable.set_value(array)


def parameters(model: Ling) -> list[Parameter]:
    found = []
    for path, variable in nnx.iter_graph(model):
        if not isinstance(variable, nnx.Param):
            continue
        shape = variable.get_value().shape
        parts = [*([] if path[0] == "lm_head" else ["model"]), *map(str, path)]
        name = ".".join(parts)
        if parts[-2] == "experts":
            stack = ".".join(parts[:-1])
            names = tuple(f"{stack}.{expert}.{parts[-1]}.weight" for expert in range(shape[0]))
            found.append(Parameter(variable, name, names, shape[1:]))
        else:
            found.append(Parameter(variable, name, (name,), shape))
    return found
