"""Writes an exported model's folder."""

import shutil
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

import ascend_xla_backend as ascend
from ascend_xla_backend.exporting import tolerance_of, write_checked_library
from ascend_xla_backend.program.steps import reads, walk
from ascend_xla_backend.program.storage import to_stored
from ling_jax.engine import programs
from ling_jax.exporter.steps import BATCH_ARRAYS, Batches, compile_step, greedy
from ling_jax.exporter.transcript import Transcript, transcribe
from ling_jax.files import write_json
from ling_jax.models.causal_lm import CausalLM

FORMAT = 1  # of model.json and the files that it describes
LIBRARY = "model"

_TEMPLATES = Path(__file__).with_name("templates")


@dataclass(frozen=True)
class Check:
    """What the exported program runs if it is given no prompt: `count` tokens after this one."""

    prompt: Sequence[int]
    count: int


def write_model(
    folder: Path,
    model: CausalLM,
    batches: Batches,
    stop_ids: Collection[int],
    check: Check | None,
    with_weights: bool = True,
) -> Transcript | None:
    """Writes into an existing folder, for the chip of the enclosing `emulate`.

    It returns what the emulator made of the check.
    """
    function = programs.ascend_step(model, greedy)
    # The checker and `make legality` get a full chunk, and a token at the end of the context.
    limits = batches.limits
    ids = np.arange(min(limits.prefill_chunk, limits.max_model_len)) % model.config.vocab_size
    steps = {
        "prefill": batches.prefill(ids.tolist(), position=0),
        "decode": batches.decode(0, position=limits.max_model_len - 1),
    }
    whole = {name: compile_step(function, model, batches, step) for name, step in steps.items()}
    weights = _named(nnx.state(model))
    caches = _named(model.cache_shapes(batches.cache_size))
    kept = _weights_in_use(whole.values(), len(weights))

    functions = {}
    for name, executable in whole.items():
        arguments = [executable.arguments[n] for n in kept] + [
            *executable.arguments[len(weights) :]
        ]
        unknown = [None] * (len(kept) + len(caches))
        pruned = replace(executable, name=name, arguments=tuple(arguments))
        functions[name] = pruned, unknown + jax.tree.leaves(steps[name])
    write_checked_library(folder, LIBRARY, functions)

    weight_names = [weights[n][0] for n in kept]
    cache_names = [name for name, _ in caches]
    _write_manifest(folder / "model.json", model, batches, weight_names, cache_names)
    if with_weights:
        _write_weights(folder / "weights", model, [weights[n][1] for n in kept])
    transcript = None
    if check:
        transcript = transcribe(function, model, batches, check.prompt, check.count)
        (folder / "vectors" / "logits.bin").write_bytes(transcript.logits.tobytes())
    tolerance = tolerance_of([x for each in whole.values() for x in each.programs], "f32")
    sizes = {
        "kWeights": len(kept),
        "kCaches": len(caches),
        "kVocabulary": model.config.vocab_size,
        "kMaxModelLength": limits.max_model_len,
    }
    header = _model_header(sizes, stop_ids, transcript, tolerance)
    (folder / "model.h").write_text(header, encoding="utf-8")
    shutil.copyfile(_TEMPLATES / "main.cpp", folder / "main.cpp")
    return transcript


def _named(tree: object) -> list[tuple[str, ArrayLike]]:
    """Lists a tree's arrays in order, each with its path."""
    pairs = jax.tree.leaves_with_path(tree)
    named = ((jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in pairs)
    return [(name.replace(".value", ""), x) for name, x in named]  # which Flax adds


def _weights_in_use(executables: Iterable["ascend.Executable"], count: int) -> list[int]:
    """Returns the numbers of the weights that any step reads. An MTP layer's are not among them."""
    used = set()
    for executable in executables:
        read = {buffer for step in walk(executable.steps) for buffer in reads(step)}
        used |= {n for n, buffer in enumerate(executable.arguments[:count]) if buffer in read}
    return sorted(used)


def _write_weights(folder: Path, model: CausalLM, weights: Sequence[ArrayLike]) -> None:
    """Writes a file for each rank, which holds its part of every weight, end to end."""
    mesh = model.partitioning.mesh
    folder.mkdir()
    for rank, device in enumerate(mesh.devices.flat if mesh and mesh.size > 1 else [None]):
        with (folder / f"rank{rank}.bin").open("wb") as file:
            for weight in weights:
                assert isinstance(weight, jax.Array)
                own = (x.data for x in weight.addressable_shards if device in (None, x.device))
                file.write(np.asarray(to_stored(next(own))).tobytes())


def _write_manifest(
    path: Path, model: CausalLM, batches: Batches, weights: list[str], caches: list[str]
) -> None:
    size = batches.cache_size
    manifest = {
        "format": FORMAT,
        "layout": str(batches.layout),
        "vocab_size": model.config.vocab_size,
        "max_model_len": batches.limits.max_model_len,
        "slots": size.slots,
        "pages": size.pages,
        "page_size": size.page_size,
        "arrays": {
            "weights": weights,
            "caches": caches,
            "batch": BATCH_ARRAYS,
            "results": ["logits", "next_token_ids"],
        },
    }
    write_json(path, manifest)


def _model_header(
    sizes: dict[str, int], stop_ids: Collection[int], check: Transcript | None, tolerance: float
) -> str:
    def vector(name: str, ids: Iterable[int]) -> str:
        return f"const std::vector<int32_t> {name} = {{{', '.join(map(str, ids))}}};"

    lines = [
        "// What main.cpp needs to know of the model, beside what the library says of itself.",
        "#pragma once",
        "",
        "#include <cstdint>",
        "#include <vector>",
        "",
        *(f"constexpr int32_t {name} = {value};" for name, value in sizes.items()),
        vector("kStopIds", sorted(stop_ids)),
        "",
        "// The check. The emulator's logits for each of its tokens are in vectors/logits.bin.",
        vector("kCheckPrompt", check.prompt if check else ()),
        vector("kCheckTokens", check.tokens if check else ()),
        f"constexpr double kTolerance = {tolerance:g};",
        "",
    ]
    return "\n".join(lines)
