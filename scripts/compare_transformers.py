"""Compares float32 logits with those of transformers, on a random checkpoint that it saved.

pip install torch==2.13.0 transformers
python scripts/compare_transformers.py
"""

import sys
import tempfile
from typing import Annotated, Any

import numpy as np
import typer

from ling_jax import LLM, LingError
from ling_jax.checkpoint.location import find_config
from ling_jax.cli.app import run_command

LIMIT = 2e-4


def compare(
    layers: Annotated[int, typer.Option(min=2, max=8, help="Of Ling-3.0-tiny's.")] = 4,
    tokens: Annotated[int, typer.Option(min=2, max=1024)] = 80,
    vocabulary: Annotated[int, typer.Option(min=16)] = 4096,
) -> None:
    """All other widths are tiny's own. The last few tokens are decoded one by one."""
    config = find_config("tiny").raw
    config |= {"num_hidden_layers": layers, "vocab_size": vocabulary, "kda_lower_bound": -5.0}
    config |= {"eos_token_id": 0, "pad_token_id": None}
    ids = np.random.default_rng(0).integers(vocabulary, size=tokens)
    with tempfile.TemporaryDirectory() as folder:
        expected, errors = save_and_run(config, ids, folder), []
        for backend in ("cpu", "xla"):
            logits = LLM(folder, backend, "float32").logits(ids, decode_from=max(1, tokens - 4))
            errors.append(abs(logits - expected).max())
            print(
                f"{backend}: off by {errors[-1]:.1e}, where logits reach {abs(expected).max():.1f}"
            )
    sys.exit(not max(errors) < LIMIT)


def save_and_run(config: dict[str, Any], ids: np.ndarray, folder: str) -> np.ndarray:
    try:
        import torch
        import transformers
    except ImportError as error:
        raise LingError(f"{error}. Run: pip install torch==2.13.0 transformers") from None
    torch.manual_seed(0)
    own = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(own, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if (
                tensor.ndim == 1 or "conv1d" in name
            ):  # constant or tiny at first, which hides faults
                tensor += torch.randn_like(tensor) * (0.02 if "expert_bias" in name else 0.2)
        model.save_pretrained(folder)
        return model(torch.tensor(ids[None])).logits[0].numpy()


if __name__ == "__main__":
    run_command(compare)
