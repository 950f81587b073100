"""Images and image files to test with."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image


def noise(height, width, seed=0, channels=3):
    return np.random.default_rng(seed).integers(256, size=(height, width, channels), dtype=np.uint8)


def saved(image, format="PNG", **options):
    file = BytesIO()
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(pixels):
    return {"type": "image_url", "image_url": {"url": data_url(saved(pixels))}}
