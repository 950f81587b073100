import base64
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from ling_jax import LingError
from ling_jax.images.reading import MAX_IMAGE_BYTES, MAX_IMAGES, open_images
from tests.images.support import data_url, noise, saved

# Flat blocks of a few colours, which a palette holds exactly and JPEG nearly so.
PICTURE = noise(2, 3).repeat(16, 0).repeat(16, 1)
GREY = PICTURE[..., 0]


def read(source):
    [opened] = open_images([source])
    return np.asarray(opened.decode()).astype(int)


def claiming(width, height):
    """A PNG whose header gives this size, and whose pixels cannot be decoded."""
    data = saved(PICTURE)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def converted(mode):
    return Image.fromarray(PICTURE).convert(mode, palette=Image.Palette.ADAPTIVE)


@pytest.mark.parametrize(
    ("data", "expected", "tolerance"),
    [
        (saved(PICTURE), PICTURE, 0),
        (saved(converted("P")), PICTURE, 0),
        (saved(PICTURE, "WEBP", lossless=True), PICTURE, 0),
        (saved(PICTURE, "JPEG", quality=98, subsampling=0, progressive=True), PICTURE, 3),
        (saved(converted("CMYK"), "JPEG", quality=98), PICTURE, 3),
        (saved(GREY), GREY[..., None], 0),
        (saved(GREY, "JPEG", quality=98), GREY[..., None], 1),
        (saved(GREY.astype(np.uint16) * 257), GREY[..., None], 0),
        (saved(GREY > 127), 255 * (GREY[..., None] > 127), 0),
        (saved(PICTURE, save_all=True, append_images=[converted("L").convert("RGB")]), PICTURE, 0),
    ],
    ids="png palette webp progressive cmyk grey grey-jpeg 16-bit 1-bit animated".split(),
)
def test_files_read_as_people_save_them(data, expected, tolerance):
    pixels = read(data)
    assert pixels.shape == PICTURE.shape
    assert np.abs(pixels - expected).max() <= tolerance


def test_every_kind_of_transparency_becomes_an_alpha_channel():
    alpha = np.where(GREY[0, 0] == GREY, 0, 255).astype(np.uint8)
    palette = converted("P")
    for data in (
        saved(np.dstack([PICTURE, alpha])),
        saved(np.dstack([PICTURE, alpha]), "WEBP", lossless=True),
        saved(np.dstack([GREY, alpha])),
        saved(palette, transparency=palette.getpixel((0, 0))),
        saved(PICTURE, transparency=tuple(PICTURE[0, 0].tolist())),
        saved(GREY.astype(np.uint16) * 257, transparency=int(GREY[0, 0]) * 257),
    ):
        np.testing.assert_array_equal(read(data)[..., 3], alpha)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright(format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # it must be turned a quarter clockwise
    data = saved(np.rot90(PICTURE), format, exif=exif, lossless=True, quality=98, subsampling=0)
    assert np.abs(read(data) - PICTURE).max() <= 3


def test_data_urls_read_as_clients_write_them():
    data = saved(noise(5, 5))
    for payload in (
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
        quote(base64.b64encode(data), safe=""),
    ):
        np.testing.assert_array_equal(read(f"DATA:image/jpg;name=a;base64,{payload}"), noise(5, 5))


def test_a_string_never_names_a_file(tmp_path):
    path = tmp_path / "picture.png"
    path.write_bytes(saved(PICTURE))
    np.testing.assert_array_equal(read(path), PICTURE)
    for url in (str(path), path.as_uri()):
        with pytest.raises(LingError, match="nothing is fetched and no file is read"):
            read(url)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (lambda: [claiming(60000, 60000)], "Image 1 is 60,000 x 60,000 pixels"),
        (lambda: [claiming(8000, 8000)] * 5, "320,000,000 pixels in all"),
        (lambda: [PICTURE] * (MAX_IMAGES + 1), "65 images, and the limit is 64"),
        (lambda: [PICTURE, bytes(MAX_IMAGE_BYTES + 1)], "Image 2 is over the limit of 32 MiB"),
        (lambda: [data_url(b"") + "AAAA" * (MAX_IMAGE_BYTES // 3 + 1)], "over the limit of 32 MiB"),
        (lambda: [saved(PICTURE, "GIF")], "not a whole PNG, JPEG or WebP"),
        (lambda: [b""], "not a whole PNG, JPEG or WebP"),
        (lambda: [data_url(b"") + "é!"], "not valid base64"),
        (lambda: [PICTURE / 255], r"float64\[32, 48, 3\]. Give a uint8 array"),
        (lambda: [PICTURE[:0]], "48 x 0 pixels"),
    ],
)
def test_bad_images_are_refused_before_decoding(sources, message):
    with pytest.raises(LingError, match=message):
        open_images(sources())


@given(st.sampled_from(["PNG", "JPEG", "WEBP"]), st.data())
def test_a_damaged_file_is_read_or_refused(format, data):
    file = bytearray(saved(PICTURE, format))
    file[data.draw(st.integers(0, len(file) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert read(bytes(file[: data.draw(st.integers(0, 2 * len(file)))])).shape[2] in (3, 4)
    except LingError as error:
        assert str(error).startswith("Image 1 is")
