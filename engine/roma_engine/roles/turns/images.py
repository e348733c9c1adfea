"""The images that a request shows."""

import mimetypes
from collections.abc import Sequence
from dataclasses import dataclass, field

from roma_engine.runtime.run import Run

MOST_IMAGES = 8  # In one message.
MOST_IMAGES_A_REQUEST = 20  # Above this, Claude takes only images of 2,000 pixels a side.
IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


@dataclass
class Images:
    paths: list[str] = field(default_factory=list)
    notice: str = ""
    """Which images are not shown, and why."""


def is_image(name: str) -> bool:
    return mimetypes.guess_type(name)[0] in IMAGE_TYPES


async def to_show(run: Run, names: Sequence[str], most: int) -> Images:
    names = [name for name in dict.fromkeys(names) if is_image(name)]
    most = min(most, MOST_IMAGES)
    images = Images([str(run.workspace.path(name)) for name in names[:most]])
    if len(names) > most:
        images.notice = f"Only the first {most} of {len(names)} images are shown."
    return images
