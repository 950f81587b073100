"""Has ModelSlim and compressed-tensors each write a small W8A8 checkpoint, with its logits.

pip install torch==2.13.0 'transformers<5' msmodelslim==26.1.0 compressed-tensors==0.21.0 typer
python scripts/write_w8a8_fixtures.py OUT
"""

from collections.abc import Callable
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers
import typer
from compressed_tensors import ModelCompressor, QuantizationConfig
from compressed_tensors.quantization import apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from msmodelslim.core.const import DeviceType
from msmodelslim.core.context import ContextFactory, ContextManager
from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config
from msmodelslim.core.runner.layer_wise_runner import LayerWiseRunner
from msmodelslim.model.qwen3.model_adapter import Qwen3ModelAdapter
from msmodelslim.processor.anti_outlier import IterSmoothProcessorConfig
from msmodelslim.processor.quant.linear import LinearProcessorConfig
from safetensors.torch import load_file

VOCAB = 32
TOKENS = 8
# How near a value may come to a tie between two steps. Nearer, float32 might round it either way.
TIE_MARGIN = 2e-4
Rounding = Callable[[torch.Tensor], torch.Tensor]


class _Adapter(Qwen3ModelAdapter):  # type: ignore[misc]
    """Calibrates on token ids, since the model has no tokenizer."""

    def _load_tokenizer(self, trust_remote_code: bool = False) -> None:
        return None

    def handle_dataset(self, dataset: list[torch.Tensor], device: object = None) -> object:
        return [[ids, torch.ones_like(ids)] for ids in dataset]


class _Ties:
    """Rounds values, and notes how near any came to a tie."""

    nearest = 1.0

    def round(self, x: torch.Tensor) -> torch.Tensor:
        self.nearest = min(self.nearest, float((x - x.floor() - 0.5).abs().min()))
        return x.round().clamp(-128, 127)


def random_model() -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 8, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(num_hidden_layers=2, initializer_range=0.2, **sizes, **heads)
    return transformers.Qwen3ForCausalLM(config).eval()


def write_modelslim(folder: Path) -> None:
    """Smooths with shifts, which add biases. It then mixes static, dynamic and float layers."""

    def quantising(scope: str, *include: str) -> LinearProcessorConfig:
        int8 = {"dtype": "int8", "method": "minmax"}
        inputs = int8 | {"scope": scope, "symmetric": scope == "per_token"}
        weights = int8 | {"scope": "per_channel", "symmetric": True}
        return LinearProcessorConfig(qconfig={"act": inputs, "weight": weights}, include=[*include])

    folder.mkdir(parents=True)
    with TemporaryDirectory() as source, ContextManager(ContextFactory().create()):
        random_model().save_pretrained(source)
        runner = LayerWiseRunner(adapter=_Adapter("Qwen3", Path(source)))
        runner.add_processor(IterSmoothProcessorConfig(symmetric=False))
        runner.add_processor(quantising("per_tensor", "*self_attn*", "*.1.mlp.down_proj"))
        runner.add_processor(quantising("per_token", "*gate_proj", "*up_proj"))
        runner.add_processor(AscendV1Config(save_directory=str(folder)))
        runner.run(calib_data=[torch.arange(VOCAB)[None]], device=DeviceType.CPU)

    [file] = folder.glob("*.safetensors")
    tensors = load_file(file)
    ties = _Ties()
    model = random_model()
    model.load_state_dict({x: y.float() for x, y in tensors.items()}, strict=False)
    for name, module in model.named_modules():
        own = {x.rpartition(".")[2]: y for x, y in tensors.items() if x.rpartition(".")[0] == name}
        if isinstance(module, torch.nn.Linear):
            module.forward = _as_vllm_ascend_computes(own, ties.round)
        elif "bias" in own:
            module.register_forward_hook(lambda _, __, y, bias=own["bias"]: y + bias)
    write_logits(folder, model, ties)


def _as_vllm_ascend_computes(parts: dict[str, torch.Tensor], rounded: Rounding) -> Rounding:
    """Returns a layer's function, with PyTorch in the place of the chip's operators."""
    weight = parts["weight"].float()

    def forward(x: torch.Tensor) -> torch.Tensor:
        if "deq_scale" in parts:
            steps = rounded(x / parts["input_scale"] + parts["input_offset"])
            scales = parts["deq_scale"].to(torch.int32).view(torch.float32)
            return (steps @ weight.T + parts["quant_bias"]) * scales
        if "weight_scale" in parts:
            size = x.abs().amax(-1, keepdim=True) / 127
            return rounded(x / size) @ weight.T * parts["weight_scale"].T * size + parts["bias"]
        return x @ weight.T + parts.get("bias", 0)

    return forward


def write_compressed_tensors(folder: Path) -> None:
    """Has static scales with zero points in attention, and symmetric ones in the MLPs."""

    def group(target: str, is_symmetric: bool) -> dict[str, object]:
        inputs = {"num_bits": 8, "strategy": "tensor", "symmetric": is_symmetric}
        weights = {"num_bits": 8, "strategy": "channel"}
        return {"targets": [target], "weights": weights, "input_activations": inputs}

    model = random_model()
    groups = {"group_0": group("Linear", True), "group_1": group("re:.*self_attn.*_proj", False)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    ties = _Ties()

    def note_ties(module: torch.nn.Linear, inputs: tuple[torch.Tensor]) -> None:
        ties.round(inputs[0] / module.input_scale)

    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            rows = module.weight.aminmax(dim=1, keepdim=True)
            module.weight_scale.copy_(calculate_qparams(*rows, scheme.weights)[0])
            reach = torch.tensor([-2.5]), torch.tensor([3.5])
            scale, zero_point = calculate_qparams(*reach, scheme.input_activations)
            module.input_scale.copy_(scale)
            module.input_zero_point.copy_(zero_point)
            module.register_forward_pre_hook(note_ties)
    folder.mkdir(parents=True)
    write_logits(folder, model, ties)
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="int-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def write_logits(folder: Path, model: transformers.PreTrainedModel, ties: _Ties) -> None:
    """Writes the logits of the first random prompt in which no value is near a tie."""
    for seed in count():
        ids = np.random.default_rng(seed).integers(VOCAB, size=TOKENS)
        ties.nearest = 1.0
        logits = model(torch.tensor(ids)[None]).logits[0]
        if ties.nearest > TIE_MARGIN:
            np.savez(folder / "expected.npz", ids=ids, logits=logits.numpy())
            return


def main(out: Path) -> None:
    with torch.no_grad():
        write_modelslim(out / "modelslim")
        write_compressed_tensors(out / "compressed-tensors")


if __name__ == "__main__":
    typer.run(main)
