"""Each family's preprocessing and tower, against the oracle's intermediate results."""

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

import ascend_xla_backend as ascend
from ling_jax import load_model
from ling_jax.engine.images import pack_patches
from ling_jax.images.placed import rotary_positions
from ling_jax.images.reading import open_images
from ling_jax.kernels.full_attention.api import attend_fully
from ling_jax.llm.images import ImagePlacer
from ling_jax.models.abstract import abstract_model
from ling_jax.models.registry import read_config, read_image_processor
from tests.images.support import noise
from tests.model.test_families import real_config
from tests.support import DATA

LING = "ling3_vl_composed"
K3 = "kimi_k3_vision"


def processor_of(name, is_published=False):
    config = read_config(DATA / name / "config.json")
    return read_image_processor(config, None if is_published else DATA / name)


def golden(name):
    """Returns the oracle's results, and its image as placed among its prompt's ids."""
    expected = np.load(DATA / name / "expected.npz")
    placer = ImagePlacer(processor_of(name), placeholder_id=250)
    fitted = [placer.fit(image) for image in open_images([expected["image"]])]
    [image] = placer.place(expected["input_ids"].tolist(), fitted).images
    return expected, image


def test_lings_patches_and_positions_are_the_oracles():
    expected, image = golden(LING)
    values, places = processor_of(LING).patches(image.pixels)
    both_frames = expected["pixel_values"].reshape(96, 3, 2, -1)
    assert np.abs(values.reshape(96, 3, 1, -1) - both_frames).max() < 1e-6
    assert [1, *places[-1] + 1] == expected["grid_thw"].tolist()
    for cut in range(138):
        pieces = rotary_positions([image], 0, cut), rotary_positions([image], cut, 137)
        np.testing.assert_array_equal(np.concatenate(pieces).T, expected["position_ids"])


def test_k3s_patches_are_the_oracles():
    expected, image = golden(K3)
    values, places = processor_of(K3).patches(image.pixels)
    _, rows, columns = expected["grid_thw"]
    by_place = expected["pixel_values"].reshape(rows, columns, -1)
    assert len(values) == rows * columns
    assert np.abs(values - by_place[*places.T]).max() < 1e-6


def test_each_of_lings_images_takes_one_position():
    placer = ImagePlacer(processor_of(LING), placeholder_id=0)
    fitted = [placer.fit(image) for image in open_images([noise(64, 64), noise(32, 128)])]
    images = placer.place([1, *[0] * 8, 1], fitted).images
    square = [[1, 1, 1], [1, 1, 2], [1, 2, 1], [1, 2, 2]]
    strip = [[2, 2, 1], [2, 2, 2], [2, 2, 3], [2, 2, 4]]
    assert rotary_positions(images, 0, 10).tolist() == [[0] * 3, *square, *strip, [3] * 3]


@pytest.mark.parametrize(
    ("name", "size", "fitted"),
    [
        (LING, (80, 112), (64, 128)),  # halves round to even
        (LING, (1, 1), (64, 64)),
        (LING, (2000, 10), (928, 32)),
        (LING, (8000, 6000), (4704, 3520)),
        (K3, (1, 1), (28, 28)),
        (K3, (215, 150), (224, 168)),
        (K3, (20000, 1), (7168, 28)),
        (K3, (8000, 6000), (4144, 3108)),
    ],
)
def test_images_are_fitted_to_the_published_limits(name, size, fitted):
    assert processor_of(name, is_published=True).fitted_size(*size) == fitted


def test_ling_lays_transparency_over_white():
    clear = Image.new("RGBA", (64, 64), (9, 9, 9, 0))
    assert (np.asarray(processor_of(LING).fit(clear)) == 255).all()


def test_k3_lays_transparency_over_a_chessboard_after_resizing():
    pixels = np.asarray(processor_of(K3).fit(Image.new("RGBA", (215, 150), (9, 9, 9, 0))))
    corner = np.kron([[255, 180], [180, 255]], np.ones((8, 8)))
    assert (pixels[:16, :16] == corner[..., None]).all()
    assert not pixels[-1].any() and not pixels[:, -1].any()  # the padding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"), [("ling-3.0-flash-vl", 434_248_944), ("kimi-k3", 447_358_976)]
)
def test_a_real_tower_has_the_published_parameters(name, count):
    tower = abstract_model(real_config(name)).vision
    assert sum(x.size for x in jax.tree.leaves(nnx.state(tower))) == count


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "cpu", "ascend"])
@pytest.mark.parametrize("name", [LING, K3])
def test_the_tower_gives_the_oracles_features(name, backend):
    expected, image = golden(name)
    graph, state = nnx.split(load_model(DATA / name, backend=backend).vision)
    jit = ascend.jit if backend == "ascend" else jax.jit
    patches = pack_patches(processor_of(name), [image.pixels], tokens=64, replicas=1)
    features = jit(lambda state, patches: nnx.merge(graph, state)(patches))(state, patches)
    assert np.abs(features[:24] - expected["image_features"]).max() < 5e-5


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["xla", "pallas", "ascend"])
def test_attention_in_tiles_is_a_softmax_over_the_real_keys(backend):
    q, k, v = np.random.default_rng(0).normal(size=(3, 600, 2, 72)).astype(np.float32)
    q = q[:300]
    for length in (1, 256, 530):
        weights = np.exp(np.einsum("thd,shd->ths", q, k[:length], dtype=np.float64) / 8)
        expected = np.einsum("ths,shd->thd", weights / weights.sum(-1, keepdims=True), v[:length])
        found = attend_fully(q, k, v, np.array([length], np.int32), 1 / 8, backend)
        np.testing.assert_allclose(found, expected, atol=1e-5)
