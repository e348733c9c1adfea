"""Images as a provider takes them. One that is over a limit is scaled down; the workspace keeps the original."""

import base64
import mimetypes
from dataclasses import dataclass
from functools import lru_cache
from io import BytesIO
from pathlib import Path

from roma_engine.models.faults import Fault
from roma_engine.models.retries import Setback

MEGABYTE = 1_000_000
SCALED_PIXELS = 4_000_000  # Providers themselves reduce an image to about this before a model sees it.
JPEG_QUALITY = 90
REMEMBERED = 8  # Scaled images, since each turn of a conversation sends them again.


@dataclass(frozen=True)
class ImageLimits:
    """Sizes are in bytes of a file, which are three quarters of the base64 that providers count."""

    image_bytes: int = 15 * MEGABYTE
    request_bytes: int = 36 * MEGABYTE
    side_pixels: int = 65_500  # The most that a JPEG can have.


@dataclass(frozen=True)
class Encoded:
    url: str
    was_scaled: bool


def encode(path: Path, limits: ImageLimits, images_in_request: int) -> Encoded:
    """A data URL. Raises OSError if the file is gone, and Setback if it is too large and cannot be scaled."""
    content = path.read_bytes()
    most_bytes = min(limits.image_bytes, limits.request_bytes // images_in_request)
    if len(content) <= most_bytes and _longest_side(content) <= limits.side_pixels:
        return Encoded(_data_url(mimetypes.guess_type(path)[0], content), was_scaled=False)
    try:
        return Encoded(_data_url("image/jpeg", _scaled(content, most_bytes, limits.side_pixels)), was_scaled=True)
    except Exception as error:  # Pillow's readers raise errors of many classes.
        raise Setback(
            Fault(
                "image_too_large",
                f"{path.name} is over the provider's limit of {most_bytes / MEGABYTE:.3g} MB and {limits.side_pixels} "
                f"pixels a side, and could not be scaled down ({type(error).__name__}). Give a smaller copy.",
            )
        ) from None


def _data_url(kind: str | None, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _longest_side(content: bytes) -> float:
    from PIL import Image

    try:
        with Image.open(BytesIO(content)) as image:
            return max(image.size)
    except Image.DecompressionBombError:
        return float("inf")
    except (OSError, ValueError):  # The provider may yet read it.
        return 0


@lru_cache(maxsize=REMEMBERED)
def _scaled(content: bytes, most_bytes: int, most_side: int) -> bytes:
    from PIL import Image, ImageOps

    with Image.open(BytesIO(content)) as original:
        factor = min((SCALED_PIXELS / (original.width * original.height)) ** 0.5, 1)
        side = min(int(max(original.size) * factor), most_side)
        original.thumbnail((side, side))
        upright = ImageOps.exif_transpose(original).convert("RGBA")
    image = Image.new("RGB", upright.size, "white")  # A JPEG has no transparency.
    image.paste(upright, mask=upright)
    while True:
        written = BytesIO()
        image.save(written, "JPEG", quality=JPEG_QUALITY)
        if written.tell() <= most_bytes:
            return written.getvalue()
        image = image.reduce(2)
