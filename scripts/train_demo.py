"""Trains the demo checkpoint on generated tasks, with the public Flax interface.

python scripts/train_demo.py OUT
"""

import json
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

import jax
import jax.numpy as jnp
import jinja2
import numpy as np
import optax
import tokenizers
import typer
from demo_tasks import training_conversation
from flax import nnx
from jax import Array
from pydantic import JsonValue

import ling_jax
from ling_jax.models import CausalLM

VOCAB_SIZE, MTP_WEIGHT = 512, 0.3
# Rows and their length, taken in turn. A short row holds a whole tool round trip, and a long one
# teaches it to keep going in a chat.
BATCH_SHAPES = [(8, 144), (8, 144), (8, 144), (3, 384)]
SHORTEST_TURN = 24  # tokens
TEMPLATE = Path(__file__).with_name("demo_template.jinja").read_text(encoding="utf-8")
END, PAD = "<|role_end|>", "<|endoftext|>"
_TAGGED = ("think", "tool_call", "tool_response", "arg_key", "arg_value")
REPLY_TAGS = sorted(f"<{slash}{name}>" for name in _TAGGED for slash in ("", "/"))
_RENDERER = jinja2.Template(TEMPLATE, trim_blocks=True, lstrip_blocks=True)
CONFIG: dict[str, JsonValue] = {
    "architectures": ["BailingMoeV3ForCausalLM"],
    "model_type": "bailing_hybrid",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 96,
    "num_hidden_layers": 6,
    "layer_group_size": 6,
    "num_nextn_predict_layers": 1,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 16,
    "short_conv_kernel_size": 4,
    "no_kda_lora": True,
    "kda_safe_gate": True,
    "kda_lower_bound": -5.0,
    "q_lora_rank": None,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "gated_attention_proj_granularity_type": "head_wise",
    "rope_theta": 6000000.0,
    "first_k_dense_replace": 2,
    "intermediate_size": 256,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "num_shared_experts": 1,
    "routed_scaling_factor": 2.5,
}


def conversation_text(random: Random, turns: int) -> str:
    """Returns a generated conversation, as the model will read and write it."""
    messages, tools, thinking = training_conversation(random, turns=turns)
    return _RENDERER.render(
        messages=messages, tools=tools, enable_thinking=thinking, add_generation_prompt=True
    )


def tokenizer_definition() -> dict[str, Any]:
    """A byte-level tokenizer: the tasks' common words whole, and all else a byte at a time."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    stand_ins = (chr(256 + n) for n in range(256))
    alphabet = [chr(byte) if byte in printable else next(stand_ins) for byte in range(256)]
    tags = [PAD, END, "<role>", "</role>", *REPLY_TAGS]

    random, words = Random(0), Counter[str]()
    for _ in range(8000):
        text = conversation_text(random, turns=2)
        words.update(
            re.findall(" ?[A-Za-z]{2,}", re.sub("|".join(map(re.escape, tags)), "\n", text))
        )
    common = [word for word, count in words.most_common(VOCAB_SIZE - 256 - len(tags)) if count > 11]
    tokens = alphabet + [word.replace(" ", alphabet[32]) for word in common]

    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {
                "id": len(tokens) + n,
                "content": tag,
                "special": tag not in REPLY_TAGS,
                **plain,
            }
            for n, tag in enumerate(tags)
        ],
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "Digits", "individual_digits": True}, byte_level],
        },
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "ignore_merges": True,
            "vocab": {token: n for n, token in enumerate(tokens)},
            "merges": [],
        },
    }


class Tokenizer:
    """The tokenizer that a definition describes."""

    def __init__(self, definition: dict[str, Any]) -> None:
        loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(definition))
        self._loaded = loaded.compile() if hasattr(loaded, "compile") else loaded  # from 1.0
        self.vocabulary: dict[str, int] = self._loaded.get_vocab()

    def encode(self, text: str) -> list[int]:
        return list(self._loaded.encode(text).ids)


def make_batch(
    random: Random, tokenizer: Tokenizer, batch: int, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Token ids [batch, length + 2], and which of them the assistant wrote."""
    ids = np.full((batch, length + 2), tokenizer.vocabulary[PAD], np.int32)
    written = np.zeros(ids.shape, np.float32)
    think, end = tokenizer.vocabulary["<think>"], tokenizer.vocabulary[END]
    for row in range(batch):
        text = conversation_text(random, turns=length // SHORTEST_TURN)
        speaking = False
        for column, token in enumerate(tokenizer.encode(text)[: length + 2]):
            ids[row, column], written[row, column] = token, speaking
            speaking = token == think or (speaking and token != end)
    return ids, written


def losses(model: CausalLM, ids: Array, written: Array) -> tuple[Array, Array]:
    """Cross-entropy on the assistant's tokens, of the main head and of the MTP layer."""
    length = ids.shape[1] - 2

    def shifted(x: Array, by: int) -> Array:
        return x[:, by : by + length]

    def loss(hidden: Array, ahead: int) -> Array:
        logits = model.logits(hidden)
        each = optax.softmax_cross_entropy_with_integer_labels(logits, shifted(ids, ahead))
        return jnp.average(each, weights=shifted(written, ahead))

    hidden = model.hidden_states(shifted(ids, 0))
    drafted = model.mtp_hidden_states(hidden, shifted(ids, 1))
    return loss(hidden, 1), loss(drafted, 2)


def learning_rate(step: int, progress: float) -> float:
    """Warms up, holds, then falls to zero as `progress` reaches 1."""
    return 4e-3 * min(step / 100, 1.0, 1.5 * (1 - progress))


def make_optimiser() -> optax.GradientTransformation:
    """Muon for the hidden matrices, and Adam for the rest."""

    def matrix_axes(
        path: jax.tree_util.KeyPath[Any], x: Array
    ) -> optax.contrib.MuonDimensionNumbers | None:
        name = jax.tree_util.keystr(path)
        hidden = x.ndim > 1 and not re.search("conv1d|embed_tokens|lm_head|'gate'", name)
        return optax.contrib.MuonDimensionNumbers(x.ndim - 1, x.ndim - 2) if hidden else None

    muon = optax.contrib.muon(
        learning_rate=1.0,
        weight_decay=0.05,
        consistent_rms=0.2,
        adam_b2=0.98,
        muon_weight_dimension_numbers=lambda tree: jax.tree.map_with_path(matrix_axes, tree),
    )
    return optax.chain(optax.clip_by_global_norm(1.0), muon)


def train(model: CausalLM, tokenizer: Tokenizer, steps: int, minutes: float, seed: int) -> None:
    graph, state = nnx.split(model)
    optimiser = make_optimiser()

    @jax.jit
    def update(
        state: optax.Params, moments: optax.OptState, ids: Array, written: Array, rate: float
    ) -> tuple[optax.Params, optax.OptState, tuple[Array, Array]]:
        def objective(state: optax.Params) -> tuple[Array, tuple[Array, Array]]:
            main, mtp = losses(nnx.merge(graph, state), ids, written)
            return main + MTP_WEIGHT * mtp, (main, mtp)

        gradients, both = jax.grad(objective, has_aux=True)(state)
        updates, moments = optimiser.update(gradients, moments, state)
        return jax.tree.map(lambda x, change: x + rate * change, state, updates), moments, both

    moments, random, recent = optimiser.init(state), Random(seed), []
    started = time.monotonic()
    for step in range(1, steps + 1):
        elapsed = (time.monotonic() - started) / 60
        progress = max((step - 1) / steps, elapsed / minutes)
        if progress >= 1:
            break
        batch = make_batch(random, tokenizer, *BATCH_SHAPES[step % len(BATCH_SHAPES)])
        state, moments, both = update(state, moments, *batch, learning_rate(step, progress))
        recent.append(both)
        if step % 50 == 0:
            main, mtp = np.mean(recent[-50:], axis=0)
            print(
                f"step {step}  loss {main:.4f}  MTP loss {mtp:.4f}  {elapsed:.1f} min", flush=True
            )
    nnx.update(model, state)


def write_assets(folder: Path) -> Tokenizer:
    """Writes all of a checkpoint but its weights, and returns its tokenizer."""
    definition = tokenizer_definition()
    tokenizer = Tokenizer(definition)
    ids = {"eos_token_id": tokenizer.vocabulary[END], "pad_token_id": tokenizer.vocabulary[PAD]}
    files = {
        "config.json": CONFIG | ids,
        "generation_config.json": {"do_sample": False, **ids},
        "tokenizer.json": definition,
        "tokenizer_config.json": {"eos_token": END, "pad_token": PAD, "chat_template": TEMPLATE},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=1), encoding="utf-8")
    return tokenizer


def main(out: Path, steps: int = 6000, minutes: float = 44.0, seed: int = 0) -> None:
    """Writes a new checkpoint, OUT, after `steps` steps or `minutes`, whichever is sooner."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        sys.exit(f"error: {out} already exists. Give the name of a new or empty folder.")
    with tempfile.TemporaryDirectory() as assets:
        tokenizer = write_assets(Path(assets))
        model = ling_jax.create_model(assets, rngs=nnx.Rngs(seed))
        train(model, tokenizer, steps, minutes, seed)
        ling_jax.save_model(model, out, dtype="bfloat16")


if __name__ == "__main__":
    typer.run(main)
