"""Modules and models work as any Flax NNX module does."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors.numpy import load_file

import ling_jax
from ling_jax import LLM, LingError
from ling_jax.modules import GQA, KDA, MLA, MLP, DecoderLayer, Indexer, MoE, ShortConvolution
from tests.support import DATA, ROOT, read_json, small_checkpoint, small_config

slow = pytest.mark.slow
LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8}
MODULES = {
    "KDA": lambda rngs: KDA(hidden_size=32, num_heads=2, head_dim=16, rngs=rngs),
    "MLA": lambda rngs: MLA(32, 2, **LATENT, rngs=rngs),
    "GQA": lambda rngs: GQA(32, 4, 2, qk_norm=True, rngs=rngs),
    "MoE": lambda rngs: MoE(32, 16, num_experts=4, top_k=2, shared_size=16, rngs=rngs),
    "MLP": lambda rngs: MLP(32, 48, rngs=rngs),
    "convolution": lambda rngs: ShortConvolution(32, 4, rngs=rngs),
    "layer": lambda rngs: DecoderLayer(32, GQA(32, 2, rngs=rngs), MLP(32, 8, rngs=rngs), rngs=rngs),
}
X = np.random.default_rng(0).normal(size=(2, 9, 32)).astype(np.float32)
call = nnx.jit(lambda module, x: module(x))


def golden(name):
    return np.load(DATA / name / "expected.npz")


def loss_of(model, ids):
    logits = model(ids[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


@pytest.mark.parametrize("name", MODULES)
def test_a_module_runs_alone_and_a_token_sees_only_its_own_rows_past(name):
    module = MODULES[name](nnx.Rngs(0))
    changed = X.copy()
    changed[0, 5] += 1
    y, after = np.asarray(call(module, X)), np.asarray(call(module, changed))
    assert y.shape == X.shape and np.isfinite(y).all()
    moved = np.abs(after - y).max(-1) > 1e-6
    assert not moved[1].any() and not moved[0, :5].any() and moved[0, 5]
    assert moved[0, 6] == (name not in ("MoE", "MLP"))


@pytest.mark.parametrize("name", [pytest.param(x, marks=[slow] * (x != "GQA")) for x in MODULES])
def test_a_modules_gradient_is_its_slope(name):
    graph, state = nnx.split(MODULES[name](nnx.Rngs(0)))

    @jax.jit
    def energy(state):
        return (nnx.merge(graph, state)(X) ** 2).sum()

    gradient = jax.grad(energy)(state)
    assert all(np.abs(leaf).max() > 0 for leaf in jax.tree.leaves(gradient))
    length = float(optax.tree.norm(gradient))
    ahead, behind = (optax.tree.add_scale(state, x / length, gradient) for x in (1e-3, -1e-3))
    assert (energy(ahead) - energy(behind)) / 2e-3 == pytest.approx(length, rel=0.02)


@slow
def test_sparse_attention_runs_alone_and_is_dense_within_its_budget():
    def mla(top_k):
        indexer = top_k and Indexer(32, 32, num_heads=2, head_dim=16, top_k=top_k, rngs=nnx.Rngs(1))
        return call(MLA(32, 2, **LATENT, indexer=indexer, rngs=nnx.Rngs(0)), X)

    difference = np.abs(mla(4) - mla(None)).max((0, 2))
    assert difference[:4].max() < 1e-5 < difference[4:].min()


def test_a_fresh_model_with_a_tied_head_starts_near_the_loss_of_a_uniform_guess():
    config = read_json(DATA / "qwen3" / "config.json") | {"num_hidden_layers": 1}
    model = ling_jax.create_model(config, rngs=nnx.Rngs(0))
    ids = np.random.default_rng(0).integers(128, size=(2, 33))
    assert model.lm_head is None and loss_of(model, ids) == pytest.approx(np.log(128), abs=0.5)


def test_one_ranks_layer_cannot_be_called_alone():
    layer = ling_jax.load_model(DATA / "qwen3", layout="tp=2").layers[0]
    for part in (layer.mixer, layer.mlp):
        with pytest.raises(LingError, match="one rank's part"):
            part(np.ones((1, 2, 48)))


def test_a_seed_decides_the_initial_values():
    first, again, other = (MLP(8, 8, rngs=nnx.Rngs(seed))(X[..., :8]) for seed in (0, 0, 1))
    assert np.array_equal(first, again) and not np.allclose(first, other)


@pytest.mark.parametrize(
    ("name", "backend", "layout"),
    [
        ("llama", "xla", None),
        pytest.param("tiny-shaped", "xla", None, marks=slow),
        pytest.param("tiny-shaped", "xla", "dp=2,tp=2,ep=4", marks=slow),
        pytest.param("qwen3_moe", "xla", "dp=2,tp=2,partitioner=auto", marks=slow),
        pytest.param("qwen3", "cpu", "tp=2", marks=slow),
        pytest.param("qwen3", "ascend", None, marks=slow),
    ],
)
def test_a_loaded_model_gives_the_golden_logits_for_each_row(name, backend, layout):
    model, expected = ling_jax.load_model(DATA / name, backend=backend, layout=layout), golden(name)
    ids = expected["input_ids"]
    logits = np.asarray(call(model, np.stack([ids[::-1], ids, ids])))
    assert logits.dtype == np.float32
    assert np.abs(logits[1:] - expected["logits"]).max() < 2e-4


@slow
@pytest.mark.parametrize(
    "layout", ["dp=2,tp=2,ep=4", "dp=2,ep=2,exchange=all_to_all", "tp=2,partitioner=auto"]
)
def test_a_sharded_model_has_the_gradients_of_one_device(layout):
    ids = np.random.default_rng(0).integers(128, size=(2, 9))

    def gradients(layout):
        model = ling_jax.load_model(DATA / "qwen3_moe", layout=layout)
        return jax.tree.leaves(nnx.jit(nnx.grad(loss_of))(model, ids))

    for found, expected in zip(gradients(layout), gradients(None), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@slow
@pytest.mark.parametrize("name", ["qwen3_moe", "ling"])
def test_bfloat16_products_give_nearly_the_gradients_of_float32(name):
    config = small_config() if name == "ling" else DATA / name
    ids = np.random.default_rng(0).integers(128, size=(2, 9))

    def gradients(dtype):
        model = ling_jax.create_model(config, rngs=nnx.Rngs(0), dtype=dtype)
        return jax.tree.leaves(nnx.jit(nnx.grad(loss_of))(model, ids))

    for found, expected in zip(gradients("bfloat16"), gradients("float32"), strict=True):
        assert np.linalg.norm(found - expected) <= 0.5 * np.linalg.norm(expected)


def test_a_model_can_be_displayed_and_built_as_shapes(capsys):
    model = nnx.eval_shape(lambda: ling_jax.create_model("tiny", rngs=nnx.Rngs(0)))
    stored = read_json(DATA / "tensors.tiny.json")["parameter_count"]
    assert sum(np.prod(x.shape) for x in jax.tree.leaves(nnx.state(model, nnx.Param))) == stored
    nnx.display(ling_jax.load_model(DATA / "qwen3_moe"))
    shown = capsys.readouterr().out
    assert "GQA" in shown and "q_proj" in shown


def test_orbax_restores_a_models_state_through_its_own_interface(tmp_path):
    state = nnx.state(ling_jax.load_model(DATA / "qwen3_moe"))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        shapes = nnx.eval_shape(lambda: ling_jax.create_model(DATA / "qwen3_moe", rngs=nnx.Rngs(0)))
        graph, abstract = nnx.split(shapes)
        model = nnx.merge(graph, checkpointer.restore(tmp_path / "state", abstract))
    expected = golden("qwen3_moe")
    assert np.abs(model(expected["input_ids"][None])[0] - expected["logits"]).max() < 2e-4


@pytest.mark.parametrize(
    ("name", "backend", "layout"), [("tiny-shaped", "xla", None), ("qwen3_moe", "cpu", "tp=2")]
)
def test_saving_gives_back_the_tensors_that_were_loaded(name, backend, layout, tmp_path):
    model = ling_jax.load_model(DATA / name, "bfloat16", backend, layout)
    ling_jax.save_model(model, tmp_path / "copy", dtype="bfloat16")
    saved = {}
    for shard in (tmp_path / "copy").glob("*.safetensors"):
        saved |= load_file(shard)
    original = load_file(DATA / name / "model.safetensors")
    assert saved.keys() == original.keys()
    for key, tensor in original.items():
        assert (saved[key].dtype, saved[key].tobytes()) == (tensor.dtype, tensor.tobytes()), key
    with pytest.raises(LingError, match="already exists"):
        ling_jax.save_model(model, tmp_path / "copy")


@slow
def test_twenty_optax_steps_teach_a_small_ling_a_text_that_generate_then_writes(tmp_path):
    start = small_checkpoint(tmp_path / "start", with_tokenizer=True)
    model = ling_jax.create_model(start, rngs=nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(5e-3), wrt=nnx.Param)
    ids = jnp.array([LLM(start).encode("What is 9 + 8? It is 17.")])

    @nnx.jit
    def step(model, optimiser):
        loss, gradients = nnx.value_and_grad(loss_of)(model, ids)
        optimiser.update(model, gradients)
        return loss

    losses = [step(model, optimiser) for _ in range(20)]
    assert losses[-1] < losses[0] / 10
    ling_jax.save_model(model, tmp_path / "trained")
    command = [sys.executable, "-m", "ling_jax.generate", "--model", tmp_path / "trained", "--raw"]
    command += ["--temperature", "0", "--max-tokens", str(ids.size), "What is 9 + 8?"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert result.stdout.startswith(" It is 17.")


@slow
def test_the_demos_training_script_writes_a_checkpoint_with_the_demos_tokenizer(tmp_path):
    import train_demo

    train_demo.main(tmp_path / "demo", steps=2)
    chat = [{"role": "user", "content": "What is 12 + 30?"}]
    assert LLM(tmp_path / "demo", drafts=1).encode(chat) == LLM().encode(chat)


@pytest.mark.parametrize("ids", [[1, 2], [[1, 2], [3]], [[0.5]], [[512]], [[-1]], [[]]])
def test_bad_token_ids_are_refused(ids):
    model = nnx.eval_shape(lambda: ling_jax.create_model(small_config(), rngs=nnx.Rngs(0)))
    with pytest.raises(LingError, match=r"[Tt]oken ids"):
        model(ids)
