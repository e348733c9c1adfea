"""Bytes as text."""

from roma_engine import ToolError

# What editors and spreadsheets save today. With all that chardet knows, a rare code page often wins in a short file.
_ENCODINGS = (
    "cp1252 ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be "
    "cp874 cp1250 cp1251 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 "
    "iso8859-2 iso8859-5 iso8859-7 koi8-r mac-roman cp850 cp866 "
    "cp932 euc-jp iso2022-jp gb18030 big5 cp949"
)
_UNICODE = ("utf-8", "utf-8-sig", "utf-16")
# Content with one of these labels is mostly in a Windows code page, if it is not Unicode.
_AS_BROWSERS_READ = {
    **dict.fromkeys(("us-ascii", "ascii", "iso-8859-1", "latin1", "utf-8", "utf8"), "cp1252"),
    "euc-kr": "cp949",
}
_BYTE_ORDER_MARK = "\ufeff"
_END_OF_FILE_PADDING = "\x1a\x00"


def decode(content: bytes, declared: str = "") -> str:
    """Text in any usual encoding, with `\\n` line ends. Binary content is a ToolError.

    `declared` is the charset that came with the content, as in a header. It narrows the choice to itself and Unicode.
    """
    return decode_and_name(content, declared)[0]


def decode_and_name(content: bytes, declared: str = "") -> tuple[str, str]:
    """As `decode`, with the name of the encoding."""
    import chardet

    charset = _AS_BROWSERS_READ.get(declared.lower(), declared)
    candidates = [charset, *_UNICODE] if chardet.registry.lookup_encoding(charset) else _ENCODINGS.split()
    # Without max_bytes, chardet would miss an accent that first appears late in the file.
    encoding = chardet.detect(
        content, max_bytes=len(content) + 1, include_encodings=candidates, no_match_encoding=candidates[0]
    )["encoding"]
    if encoding is None:
        raise ToolError("The content is binary, not text.")
    text = content.decode(encoding, "replace").lstrip(_BYTE_ORDER_MARK).rstrip(_END_OF_FILE_PADDING)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n"), encoding


def detect(content: bytes) -> str | None:
    """The likeliest encoding. None if the content is binary."""
    import chardet

    return chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS.split())["encoding"]
