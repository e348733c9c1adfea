"""What every parser needs: a limit on what a zip unpacks to, and one clear error for a damaged file."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from roma_engine import ToolError

ZIP_SIGNATURE = b"PK\x03\x04"
OLD_OFFICE_SIGNATURE = b"\xd0\xcf\x11\xe0"
MAX_UNPACKED_BYTES = 500_000_000
MAX_MEMBERS = 50_000

_MAX_CAUSE_CHARACTERS = 200


@contextmanager
def parsing(label: str) -> Iterator[None]:
    try:
        yield
    except (ToolError, MemoryError):
        raise
    except BaseException as error:
        is_rust_panic = type(error).__name__ == "PanicException"  # Each Rust library has a class of its own.
        if not isinstance(error, Exception) and not is_rust_panic:
            raise
        cause = str(error)[:_MAX_CAUSE_CHARACTERS] or type(error).__name__
        raise ToolError(f"{label} is damaged, or not what its name says ({cause}). Save it again.") from error


def open_zip(content: bytes, label: str) -> zipfile.ZipFile:
    """The archive, if what it says it holds is within the limits. zipfile reads no more of a member than that."""
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise ToolError(f"{label} is damaged or incomplete ({error}). Save or download it again.") from None
    if len(archive.infolist()) > MAX_MEMBERS:
        raise ToolError(f"{label} holds over the limit of {MAX_MEMBERS:,} files. Split it.")
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise ToolError(f"{label} unpacks to over the limit of {MAX_UNPACKED_BYTES // 10**6} MB. Split it.")
    return archive


def parse_xml(archive: zipfile.ZipFile, name: str) -> Any:
    from lxml import etree

    return etree.fromstring(archive.read(name), etree.XMLParser(resolve_entities=False))
