"""The images that a model can be shown."""

from roma_engine import ToolError

MAX_IMAGE_BYTES = 20_000_000
_SIGNATURES = (b"\x89PNG", b"\xff\xd8", b"GIF8", b"RIFF")


def check_image(name: str, content: bytes) -> None:
    if len(content) > MAX_IMAGE_BYTES:
        raise ToolError(f"{name} is over the limit of {MAX_IMAGE_BYTES // 10**6} MB for an image. Scale it down.")
    if not content.startswith(_SIGNATURES):
        raise ToolError(f"{name} is not a PNG, JPEG, GIF or WebP image. Save it as one.")
