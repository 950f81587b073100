"""Has transformers write the expected results for the tests of the Llama-style families.

pip install torch==2.13.0 transformers
python scripts/write_llama_fixtures.py OUT
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import typer

from ling_jax.files import new_folder

REPLY = 24  # tokens
_SMALL: dict[str, Any] = {"vocab_size": 128, "hidden_size": 48, "intermediate_size": 64}
_SMALL |= {"num_hidden_layers": 2, "max_position_embeddings": 512}
CONFIGS: dict[str, dict[str, Any]] = {
    # Under tp=2, one group of three queries straddles the ranks.
    "llama3": {
        "model_type": "llama",
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen3": {
        "model_type": "qwen3",
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
}

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATS = [
    [("user", "Why is the sky blue?")],
    [("system", "You are a terse pirate."), ("user", "Describe the sea at night.")],
    [("user", "Write a Python function that reverses a string.")],
    [
        ("user", "My name is Ada, and I keep bees."),
        ("assistant", "It is good to meet you, Ada."),
        ("user", "What should I plant for them?"),
    ],
    [("user", "Explain the words “naïve café” and 你好 🙂 in detail.\n\n  Keep it friendly.")],
]


def write_small_model(folder: Path, settings: dict[str, Any]) -> None:
    """Saves random bfloat16 weights, and what they compute in float32."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**_SMALL, **settings, eos_token_id=None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in model.parameters():  # the usual initial values are too small to show faults
        spread = 0.3 if tensor.ndim == 1 else 1.5 * tensor.shape[-1] ** -0.5
        tensor += torch.randn_like(tensor) * spread
    model.save_pretrained(folder)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = torch.randint(config.vocab_size, (1, 137))
    reply, reply_logits = greedy(model, prompt)
    np.savez(
        folder / "expected.npz",
        input_ids=prompt[0].numpy(),
        logits=model(prompt).logits[0].numpy(),
        greedy_ids=reply,
        greedy_logits=reply_logits,
    )


def smollm2_replies() -> list[dict[str, Any]]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    cases = []
    for chat in CHATS:
        messages = [{"role": role, "content": content} for role, content in chat]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply, _ = greedy(model, torch.tensor([prompt]))
        text = tokenizer.decode(reply, skip_special_tokens=True)
        cases.append(
            {"messages": messages, "prompt_ids": prompt, "greedy_ids": reply, "text": text}
        )
    return cases


def greedy(model: Any, prompt: Any) -> tuple[list[int], np.ndarray]:
    """Returns the greedy continuation, and the logits that chose each of its tokens."""
    result = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=REPLY,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return result.sequences[0, prompt.shape[1] :].tolist(), torch.cat(result.logits).numpy()


def main(out: Path) -> None:
    """Writes a new folder, OUT, whose contents belong in tests/data."""
    with new_folder(out) as folder, torch.no_grad():
        for name, settings in CONFIGS.items():
            write_small_model(folder / name, settings)
        lines = (json.dumps(case, ensure_ascii=False) + "\n" for case in smollm2_replies())
        (folder / "smollm2.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    typer.run(main)
