"""Bytes as text."""

from roma_engine import ToolError

_BYTE_ORDER_MARK = "\ufeff"
_END_OF_FILE_PADDING = "\x1a\x00"


def decode(content: bytes) -> str:
    """Text in any usual encoding, with `\\n` line ends. Binary content is a ToolError."""
    import chardet

    # Without max_bytes, chardet would miss an accent that first appears late in the file.
    encoding = chardet.detect(content, max_bytes=len(content) + 1, prefer_superset=True)["encoding"]
    if encoding is None:
        raise ToolError("The content is binary, not text.")
    text = content.decode(encoding, "replace").lstrip(_BYTE_ORDER_MARK).rstrip(_END_OF_FILE_PADDING)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
