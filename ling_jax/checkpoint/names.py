"""Which checkpoint tensors make up each of the model's parameters."""

from dataclasses import dataclass
from typing import Any

from flax import nnx

from ling_jax.kernels.weight import Weight
from ling_jax.model import Ling

_PUBLISHED_AS_FLOAT32 = ("A_log", "dt_bias", "expert_bias")


@dataclass(frozen=True)
class Parameter:
    variable: nnx.Variable[Any]
    tensor_names: tuple[str, ...]  # one, or one for each expert of a stack
    tensor_shape: tuple[int, ...]

    @property
    def array(self) -> Any:
        """Its data, or only its shape if the model is not loaded."""
        value = self.variable.get_value()
        return value.data if isinstance(value, Weight) else value

    @property
    def axes(self) -> tuple[str | None, ...]:
        value = self.variable.get_value()
        return value.axes if isinstance(value, Weight) else tuple(self.variable.axes)

    @property
    def published_dtype(self) -> str:
        return "F32" if self.tensor_names[0].endswith(_PUBLISHED_AS_FLOAT32) else "BF16"


def parameters(model: Ling) -> list[Parameter]:
    found = []
    for path, variable in nnx.iter_graph(model):
        if not isinstance(variable, nnx.Param):
            continue
        value = variable.get_value()
        shape = (value.data if isinstance(value, Weight) else value).shape
        parts = [*([] if path[0] == "lm_head" else ["model"]), *map(str, path)]
        if parts[-2] == "experts":
            stack = ".".join(parts[:-1])
            names = tuple(f"{stack}.{expert}.{parts[-1]}.weight" for expert in range(shape[0]))
            found.append(Parameter(variable, names, shape[1:]))
        else:
            found.append(Parameter(variable, (".".join(parts),), shape))
    return found
