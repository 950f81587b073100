"""A small tiktoken.model, and the tokenizer_config.json that goes with it."""

import json
from base64 import b64encode

from ling_jax.chat.tool_calls.sections import CALL_TAGS

MERGED = [b"th", b"in", b"thi", b"ink", b"think", b" t", b"12", b"123", b'="', b"<|", b"|>"]
RANKED = [*(bytes([byte]) for byte in range(256)), *MERGED]
SPECIALS = [
    *("[BOS]", "[EOS]", "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"),
    *("<|media_begin|>", "<|media_content|>", "<|media_pad|>", "<|media_end|>"),
    *("<|im_system|>", "<|im_user|>", "<|im_assistant|>", "<|im_middle|>", "<|im_end|>"),
    *CALL_TAGS,
]
VOCAB_SIZE = len(RANKED) + 256
LINES = [f"{b64encode(token).decode()} {rank}" for rank, token in enumerate(RANKED)]


def write_tiktoken(folder, **settings):
    (folder / "tiktoken.model").write_text("\n".join(LINES) + "\n")
    named = {
        token_id: {"content": name, "special": name not in CALL_TAGS}
        for token_id, name in enumerate(SPECIALS, len(RANKED))
    }
    named[VOCAB_SIZE - 1] = {"content": "[PAD]", "special": True}
    config = {"added_tokens_decoder": named, "eos_token": "[EOS]", **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
