"""Paths, and small checkpoints to test with."""

import json
import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ling_jax import LLM
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.checkpoint.synthetic import write_random_checkpoint

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
BACKENDS = ["xla", "cpu", "pallas", "ascend"]


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit_json(path, **changes):
    path.write_text(json.dumps((read_json(path) if path.exists() else {}) | changes))


def small_config(**changes):
    """One KDA layer and one MLA layer with experts, and the demo's vocabulary. Quick to compile."""
    sizes = {"num_hidden_layers": 2, "layer_group_size": 2, "vocab_size": 512, "eos_token_id": None}
    return read_json(DATA / "tiny-shaped" / "config.json") | sizes | changes


def small_checkpoint(path, with_tokenizer=False, shard_bytes=2**29, **changes):
    write_random_checkpoint(small_config(**changes), path, shard_bytes=shard_bytes)
    if with_tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(DEMO_FOLDER / name, path)
    return path


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


@cache
def demo(backend="xla"):
    return LLM(backend=backend)


def lings_template():
    """It is the makers', and is not distributed here."""
    path = Path(os.environ.get("LING_CHAT_FIXTURES", "")) / "chat_template.jinja"
    if not path.exists():
        pytest.skip(
            "set LING_CHAT_FIXTURES to a folder with chat_template.jinja and chat_cases.json"
        )
    return path


def user(text):
    return [{"role": "user", "content": text}]


def relative_error(actual, expected):
    return np.linalg.norm(np.asarray(actual, np.float64) - expected) / np.linalg.norm(expected)
