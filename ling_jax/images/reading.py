"""Reads PNG, JPEG and WebP images as people save them. Limits are checked before decoding."""

import base64
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image, ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from ling_jax.errors import LingError

MAX_IMAGE_BYTES = 32 * 2**20
MAX_IMAGE_PIXELS = 2**26
MAX_IMAGES = 64  # in one prompt
MAX_PROMPT_PIXELS = 2**28


@dataclass(frozen=True)
class OpenedImage:
    """An image whose header has been read, and whose pixels may not have been."""

    name: str  # for messages
    image: Image.Image

    @property
    def size(self) -> tuple[int, int]:
        """The width and height as they are stored. Decoding may swap them."""
        return self.image.size

    def decode(self) -> Image.Image:
        """Returns the image upright, in 8-bit RGB or, if it has transparency, RGBA."""
        with _naming_damage(self.name):
            image = ImageOps.exif_transpose(self.image)
            if image.mode.startswith("I"):
                image = _to_eight_bits(image)
            return image.convert("RGBA" if image.has_transparency_data else "RGB")


# A string is a data: URL and never a path. So no JSON, whoever sent it, can name a file.
ImageSource = np.ndarray | Image.Image | bytes | str | os.PathLike[str] | OpenedImage


def open_images(sources: Sequence[ImageSource]) -> list[OpenedImage]:
    """Reads the headers of a prompt's images, and refuses those that are past a limit."""
    if len(sources) > MAX_IMAGES:
        raise LingError(
            f"The prompt has {len(sources):,} images, and the limit is {MAX_IMAGES}. Give fewer."
        )
    opened = [_open(source, number) for number, source in enumerate(sources, 1)]
    pixels = sum(each.image.width * each.image.height for each in opened)
    if pixels > MAX_PROMPT_PIXELS:
        raise LingError(
            f"The prompt's images have {pixels:,} pixels in all, and the limit is "
            f"{MAX_PROMPT_PIXELS:,}. Shrink them, or give fewer."
        )
    return opened


def _read_file(path: Path) -> bytes:
    """Returns a file's bytes, if they are within the limit."""
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_IMAGE_BYTES + 1)
    except OSError as error:
        raise LingError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    _check_bytes(len(data), str(path))
    return data


def _open(source: ImageSource, number: int) -> OpenedImage:
    if isinstance(source, OpenedImage):
        return source
    name = f"Image {number}"
    if isinstance(source, os.PathLike):
        name = os.fspath(source)
        source = _read_file(Path(source))
    elif isinstance(source, str):
        source = _read_data_url(source, name)
    if isinstance(source, bytes):
        source = _read_header(source, name)
    image = source if isinstance(source, Image.Image) else _from_array(source, name)
    if not 0 < image.width * image.height <= MAX_IMAGE_PIXELS:
        raise LingError(
            f"{name} is {image.width:,} x {image.height:,} pixels, but an image must have from 1 "
            f"to {MAX_IMAGE_PIXELS:,}. Resize it."
        )
    return OpenedImage(name, image)


def _read_data_url(url: str, name: str) -> bytes:
    """The bytes say what the format is, since clients often declare the wrong type."""
    heading, _, payload = url.partition(",")
    heading = heading.strip().lower()
    if not (heading.startswith("data:") and heading.endswith(";base64")):
        raise LingError(
            f"{name} has the URL {url[:40]!r}, but nothing is fetched and no file is read. Send "
            "the image itself, as in data:image/png;base64,iVBORw0KGgo..."
        )
    _check_bytes(len(payload) // 2, name)  # its line breaks are not yet removed
    digits = "".join(unquote(payload).split()).rstrip("=")
    _check_bytes(len(digits) * 3 // 4, name)
    try:
        return base64.b64decode(digits + "=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise LingError(f"{name} is not valid base64. Encode the file's bytes again.") from None


def _read_header(data: bytes, name: str) -> Image.Image:
    """Unlike `Image.open`, this tries no other decoder, and leaves the limit on pixels to us."""
    _check_bytes(len(data), name)
    with _naming_damage(name):
        for kind in (PngImageFile, JpegImageFile):
            with suppress(SyntaxError):  # how Pillow says that a file is of another format
                return kind(BytesIO(data))
        if data[8:12] == b"WEBP":
            return WebPImageFile(BytesIO(data))
    raise LingError(f"{name} is not a whole PNG, JPEG or WebP image. Save it as one of those.")


def _from_array(source: object, name: str) -> Image.Image:
    array = np.asarray(source if hasattr(source, "__array__") else None)
    has_channels = array.ndim == 3 and array.shape[2] in (3, 4)
    if array.dtype != np.uint8 or not (has_channels or array.ndim == 2):
        found = f"{array.dtype}{list(array.shape)}" if array.ndim else f"{source!r:.40}"
        raise LingError(
            f"{name} is {found}. Give a uint8 array [height, width, 3], a Pillow image, or a "
            "PNG, JPEG or WebP file."
        )
    return Image.fromarray(array)


def _check_bytes(count: int, name: str) -> None:
    if count > MAX_IMAGE_BYTES:
        raise LingError(
            f"{name} is over the limit of {MAX_IMAGE_BYTES >> 20} MiB. Shrink or compress it."
        )


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit grey, which Pillow's own conversion would clip to white."""
    values = np.asarray(image)
    grey = Image.fromarray((values.clip(0, 0xFFFF) >> 8).astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


@contextmanager
def _naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Pillow's decoders raise many kinds
        raise LingError(f"{name} is damaged or cut short ({error}). Save it again.") from None
