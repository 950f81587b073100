"""Saves what transformers' indexer makes of random weights and inputs, for the tests.

pip install torch==2.13.0 transformers==5.27.1
python scripts/write_indexer_fixtures.py OUT.npz
"""

import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers.models.glm5_next import modeling_glm5_next as glm

TOKENS, EMBED, LATENT = 150, 24, 16
SIZES = {"index_n_heads": 16, "index_head_dim": 16, "index_topk": 32}


def run(pool: int) -> dict[str, np.ndarray]:
    torch.manual_seed(pool)
    shape = {"hidden_size": EMBED, "q_lora_rank": LATENT, "qk_rope_head_dim": 0}
    pooling = {"index_kpool": pool, "index_kpool_always_select_tail": True}
    config: Any = SimpleNamespace(**SIZES, **shape, **pooling)
    indexer = glm.Glm5NextTextIndexer(config, 0)
    weights = indexer.state_dict()
    for tensor in weights.values():
        tensor += 0.3 * torch.randn_like(tensor)
    x, q_latent = torch.randn(1, TOKENS, EMBED), torch.randn(1, TOKENS, LATENT)
    select = glm.select_compression_indices
    with mock.patch.object(glm, "select_compression_indices", wraps=select) as selection:
        chosen = indexer(x, q_latent, torch.arange(TOKENS + 1)[None])
    arrays = {"x": x, "q_latent": q_latent, "scores": selection.call_args.args[0]}
    arrays["chosen"] = chosen.to(torch.int16)
    arrays = {name: array[0] for name, array in arrays.items()} | weights
    return {f"{pool}.{name}": array.numpy() for name, array in arrays.items()}


if __name__ == "__main__":
    saved: dict[str, Any] = run(1) | run(4) | run(16)
    with Path(sys.argv[1]).open("xb") as file:
        np.savez_compressed(file, **saved)
