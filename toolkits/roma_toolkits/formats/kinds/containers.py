"""Files that hold other files: zip archives, e-mail with its attachments, and mailboxes."""

import os
import unicodedata
import zipfile
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from roma_engine import ToolError
from roma_toolkits.formats.document import Document, storable
from roma_toolkits.formats.encodings import decode
from roma_toolkits.formats.kinds.mail import read_mail, split_mailbox
from roma_toolkits.formats.parsing import open_zip

ARCHIVES = (".zip", ".mbox")  # These have no text of their own.
CONTAINERS = (*ARCHIVES, ".eml")

_ENCRYPTED_FLAG = 0x1
_UTF8_NAME_FLAG = 0x800
_SYSTEM_FILES = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"}


class Member(NamedTuple):
    name: str
    size: int
    read: Callable[[], bytes]


def members(content: bytes, label: str) -> dict[str, Member]:
    """By relative names that are all different. `label` is the container's name, whose ending tells its kind."""
    if label.lower().endswith(".zip"):
        return _by_name(_zip_members(content, label))
    if label.lower().endswith(".mbox"):
        return _held(split_mailbox(content, label))
    return _held(read_mail(content, label).attachments)


def read_container(content: bytes, label: str) -> Document:
    """An archive's list of files, or a message with the list of its attachments."""
    if label.lower().endswith(ARCHIVES):
        return Document("", _listing("Files, each read by its path:", members(content, label), label))
    mail = read_mail(content, label)
    if mail.attachments:
        mail.blocks.append(_listing("Attachments, each read by its path:", _held(mail.attachments), label))
    return Document(mail.subject, storable("\n\n".join(filter(None, mail.blocks))), unread=tuple(mail.unread))


def _listing(heading: str, found: dict[str, Member], label: str) -> str:
    lines = [f"{label}/{name} ({member.size:,} bytes)" for name, member in found.items()]
    return "\n".join([heading, *(lines or ["(none)"])])


def _held(files: list[tuple[str, bytes]]) -> dict[str, Member]:
    return _by_name([Member(name, len(content), partial(bytes, content)) for name, content in files])


def _by_name(found: list[Member]) -> dict[str, Member]:
    named: dict[str, Member] = {}
    copies: dict[str, int] = {}
    for member in found:
        parts = unicodedata.normalize("NFC", member.name).replace("\\", "/").split("/")
        wanted = "/".join(part for part in parts if part not in ("", ".", "..")) or "unnamed"
        stem, suffix = os.path.splitext(wanted)
        name = wanted
        while name in named:
            copies[wanted] = copies.get(wanted, 1) + 1
            name = f"{stem} ({copies[wanted]}){suffix}"
        named[name] = member
    return named


def _zip_members(content: bytes, label: str) -> list[Member]:
    archive = open_zip(content, label)  # It holds nothing but memory, and stays open for its members.
    found = []
    for entry in archive.infolist():
        name = entry.filename.replace("\\", "/")
        if not name.isascii() and not entry.flag_bits & _UTF8_NAME_FLAG:
            name = decode(name.encode("cp437"))  # zipfile assumed that code page, but the archive names none.
        if not name.endswith("/") and not _SYSTEM_FILES.intersection(name.split("/")):
            found.append(Member(name, entry.file_size, partial(_unzip, archive, entry, f"{label}/{name}")))
    return found


def _unzip(archive: zipfile.ZipFile, entry: zipfile.ZipInfo, label: str) -> bytes:
    if entry.flag_bits & _ENCRYPTED_FLAG:
        raise ToolError(f"{label} is protected by a password. Unpack the archive first.")
    with archive.open(entry) as file:
        return file.read(entry.file_size + 1)
