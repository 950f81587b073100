import shutil
import signal
import subprocess
import sys
import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from ling_jax import LLM, LingError
from ling_jax.checkpoint import convert
from ling_jax.checkpoint.convert import convert_checkpoint
from ling_jax.checkpoint.location import DEMO_FOLDER
from ling_jax.checkpoint.names import parameters
from ling_jax.files import new_folder
from sharding import Layout, parse_layout
from tests.support import DATA, ROOT, edit_json, edit_tensors, small_checkpoint

ONE = Layout()
# Ends its own process by a signal, once some parameters are written.
INTERRUPTED = """
import itertools, os, sys
from ling_jax.checkpoint import convert
from ling_jax.cli.app import main

read, reads, blow = convert.read_parameter, itertools.count(), int(sys.argv.pop())
def interrupted(*arguments):
    if next(reads) == 5:
        os.kill(os.getpid(), blow)
    return read(*arguments)
convert.read_parameter = interrupted
main()
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """It has a tensor of each type that can be read."""
    folder = small_checkpoint(tmp_path_factory.mktemp("hf") / "model", with_tokenizer=True)
    (folder / "LICENSE").write_text("Do as you like.")
    thirds = {
        "model.norm.weight": "f8",
        "lm_head.weight": "f4",
        "model.word_embeddings.weight": "f2",
    }
    edit_tensors(folder, lambda t: t.update({k: t[k].astype(x) / 3 for k, x in thirds.items()}))
    return folder


@pytest.fixture(scope="module")
def converted(original):
    convert_checkpoint(original, original.with_name("orbax"), None, parse_layout("a2"))
    return original.with_name("orbax")


def bits(arrays):
    return {name: (x.dtype, x.shape, np.asarray(x).tobytes()) for name, x in arrays.items()}


def weights(folder, layout=None):
    llm = LLM(folder, "xla", "float32", layout)  # which keeps the published order
    return bits({p.name: p.array for p in parameters(llm._model)})


@pytest.mark.parametrize("layout", [None, "tp=8", "dp=4,tp=2,ep=4"])
def test_orbax_saved_under_one_layout_restores_bit_for_bit_under_another(
    original, converted, layout
):
    assert weights(converted, layout) == weights(original)


def test_there_and_back_changes_no_tensor_and_keeps_every_other_file(original, converted, tmp_path):
    assert convert_checkpoint(converted, tmp_path / "back", None, ONE) == "hf"
    assert [x.name for x in tmp_path.iterdir()] == ["back"]
    assert {x.name for x in (tmp_path / "back").iterdir()} == {x.name for x in original.iterdir()}
    back, first = (load_file(x / "model.safetensors") for x in (tmp_path / "back", original))
    assert bits(back) == bits(first)


def test_orbax_itself_restores_it(original, converted):
    import orbax.checkpoint as ocp

    name = "model.layers.1.mlp.experts.{}up_proj{}"
    stack = ocp.StandardCheckpointer().restore(converted / "orbax")[name.format("", "")]
    expert = load_file(original / "model.safetensors")[name.format("7.", ".weight")]
    assert np.array_equal(stack[7], expert)


def test_a_checkpoint_of_format_1_still_loads():
    llm = LLM(DATA / "orbax.format1", dtype="float32")
    held = {p.name: p.array for p in parameters(llm._model)}
    for name, array in held.items():  # every value is the length of its tensor's name
        values = np.asarray(array).view(jax.numpy.bfloat16) if array.dtype == "uint16" else array
        assert (values == len(name)).all()


def test_a_parameter_is_let_go_before_many_more_are_read(original, tmp_path, monkeypatch):
    read, arrays, alive = convert.read_parameter, [], []

    def watched(*arguments):
        alive.append(sum(x() is not None for x in arrays))
        arrays.append(weakref.ref(array := read(*arguments)))
        return array

    monkeypatch.setattr(convert, "read_parameter", watched)
    convert_checkpoint(original, tmp_path / "out", None, ONE)
    assert len(alive) > 30 and max(alive) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("blow", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_no_half_checkpoint(original, tmp_path, blow):
    command = [
        sys.executable,
        "-c",
        INTERRUPTED,
        "convert",
        original,
        tmp_path / "out",
        f"{blow:d}",
    ]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0 and "Traceback" not in ended.stderr
    assert not list(tmp_path.rglob("config.json"))
    assert [x.name for x in tmp_path.iterdir()] == [".out.partial"] * (blow == signal.SIGKILL)
    convert_checkpoint(original, tmp_path / "out", "hf", ONE)
    assert [x.name for x in tmp_path.iterdir()] == ["out"]


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(original, converted, tmp_path):
    with pytest.raises(LingError, match="already exists"):
        convert_checkpoint(original, converted, None, ONE)
    with new_folder(tmp_path / "busy"), pytest.raises(LingError, match="Another process"):
        convert_checkpoint(original, tmp_path / "busy", None, ONE)

    damaged = shutil.copytree(converted, tmp_path / "damaged")
    max(damaged.rglob("d/*"), key=lambda x: x.stat().st_size).write_bytes(b"cut")
    for form in ("hf", "orbax"):
        with pytest.raises(LingError, match="missing or damaged"):
            convert_checkpoint(damaged, tmp_path / "out", form, ONE)
    assert {x.name for x in tmp_path.iterdir()} == {"busy", "damaged"}


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("ling_jax.json", {"format": 2}, "reads format 1. Upgrade"),
        ("ling_jax.json", {"tensors": ["nothing"]}, "missing or damaged"),
        ("config.json", {"num_experts": 32}, r"has shape \[16, .*implies \[32, "),
    ],
)
def test_a_wrong_manifest_or_config_is_refused(converted, tmp_path, file, changes, message):
    edit_json(shutil.copytree(converted, tmp_path / "copy") / file, **changes)
    with pytest.raises(LingError, match=message):
        LLM(tmp_path / "copy")


def test_flipped_bytes_in_a_chunk_are_found_and_the_tensor_is_named(original, converted, tmp_path):
    name = "model.word_embeddings.weight"
    row = load_file(original / "model.safetensors")[name][5].tobytes()
    damaged = shutil.copytree(converted, tmp_path / "damaged")
    [file] = [x for x in damaged.rglob("d/*") if row in x.read_bytes()]
    file.write_bytes(file.read_bytes().replace(row, bytes(4) + row[4:]))
    with pytest.raises(LingError, match=f"tensor {name} is missing or damaged"):
        convert_checkpoint(damaged, tmp_path / "out", "hf", ONE)


def test_orbax_is_hardly_larger_than_its_tensors_and_has_few_files(tmp_path):
    sizes = {}
    for form in ("hf", "orbax"):
        convert_checkpoint(None, tmp_path / form, form, ONE, "int8")
        sizes[form] = [x.stat().st_size for x in (tmp_path / form).rglob("*") if x.is_file()]
    assert sum(sizes["orbax"]) < 1.15 * sum(sizes["hf"]) and len(sizes["orbax"]) < 25


@pytest.mark.slow
@pytest.mark.parametrize("form", ["orbax", "hf"])
def test_a_disk_that_fills_up_gives_one_message(tmp_path, form):
    limited = "bash", "-c", 'trap "" XFSZ; ulimit -f 200; exec "$@"', "bash"
    command = sys.executable, "-m", "ling_jax.convert", DEMO_FOLDER, tmp_path / "out", "--to", form
    ended = subprocess.run([*limited, *command], cwd=ROOT, capture_output=True, text=True)
    [message] = ended.stderr.splitlines()
    assert ended.returncode == 1 and "Cannot write" in message and not any(tmp_path.iterdir())
