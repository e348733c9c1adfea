"""E-mail in the standard format (.eml), and mailboxes of it (.mbox)."""

import codecs
import mimetypes
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from roma_engine import ToolError
from roma_toolkits.formats.document import Unread, storable
from roma_toolkits.formats.encodings import decode
from roma_toolkits.formats.kinds.html import read_html
from roma_toolkits.formats.notes import note_line

if TYPE_CHECKING:
    from email.message import EmailMessage

_HEADERS = ("From", "To", "Cc", "Bcc", "Date", "Subject")
_SIGNATURES = ("application/pgp-signature", "application/pkcs7-signature", "application/x-pkcs7-signature")
_ENCRYPTED = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
_MESSAGE_START = re.compile(rb"(?m)^From \S+ +\w{3} \w{3} [ \d]?\d .*\n")


@dataclass
class Mail:
    subject: str = ""
    blocks: list[str] = field(default_factory=list)
    """The headers, and each part of the body."""
    attachments: list[tuple[str, bytes]] = field(default_factory=list)
    unread: list[Unread] = field(default_factory=list)
    pictures: int = 0
    """Those that are part of the body, such as a signature's logo."""


def read_mail(content: bytes, label: str) -> Mail:
    from email import message_from_bytes, policy

    if content.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # An editor has saved it.
        content = decode(content).encode()
    message = message_from_bytes(content.lstrip(), policy=policy.default)
    headers = {name: value for name in _HEADERS if (value := _header(message, name))}
    mail = Mail(headers.get("Subject", ""), ["\n".join(f"{name}: {value}" for name, value in headers.items())])
    _add_part(mail, message, label)
    if mail.pictures:
        mail.blocks.append(note_line(f"Pictures in the text, which are not read: {mail.pictures}"))
    return mail


def split_mailbox(content: bytes, label: str) -> list[tuple[str, bytes]]:
    """The messages, named by their position."""
    before, *messages = _MESSAGE_START.split(content)
    if before.strip():
        raise ToolError(f"{label} is not a mailbox: it does not start with a From line. Export it again.")
    return [(f"{number}.eml", re.sub(rb"(?m)^>(>*From )", rb"\1", raw)) for number, raw in enumerate(messages, 1)]


def _header(message: "EmailMessage", name: str) -> str:
    """Parsed as plain text, since the parsers of addresses and dates drop or refuse what is malformed."""
    values = [value for key, value in message.raw_items() if key.lower() == name.lower()]
    unfolded = " ".join(", ".join(values).split())
    as_written = decode(unfolded.encode(errors="surrogateescape"))
    return storable(str(message.policy.header_fetch_parse("Subject", as_written)))


def _add_part(mail: Mail, part: Any, label: str) -> None:
    kind = part.get_content_type()
    name = storable(part.get_filename() or "")
    is_attached = bool(name) or part.is_attachment()
    if kind in _ENCRYPTED:
        mail.unread.append(Unread(f"The body of {label} is encrypted or sealed. Save a decrypted copy."))
    elif kind == "message/rfc822" and part.is_multipart():
        forwarded = part.get_payload(0).as_bytes(policy=part.policy.clone(refold_source="none"))
        mail.attachments.append((f"{name.removesuffix('.eml') or 'message'}.eml", forwarded))
    elif part.is_multipart():
        for inner in _wanted_parts(part):
            _add_part(mail, inner, label)
    elif kind.startswith("image/") and "Content-ID" in part and not part.is_attachment():
        mail.pictures += 1
    elif kind.startswith(("text/", "multipart/")) and not is_attached:
        text = _body_text(mail, part, label)
        mail.blocks.append(read_html(text, label).text if kind == "text/html" else text.strip())
    elif kind not in _SIGNATURES:
        name = name or f"attachment{mimetypes.guess_extension(kind) or ''}"
        mail.attachments.append((name, part.get_payload(decode=True)))


def _body_text(mail: Mail, part: Any, label: str) -> str:
    try:
        return decode(part.get_payload(decode=True), part.get_content_charset() or "")
    except ToolError:  # The headers and attachments are still worth reading.
        mail.unread.append(Unread(f"The body of {label} is binary, not text, and is unread."))
        return ""


def _wanted_parts(part: Any) -> list[Any]:
    """Alternatives say the same. The plain one is dropped for a richer one, which has the tables."""
    parts: list[Any] = part.get_payload()
    if part.get_content_subtype() != "alternative":
        return parts
    if any(inner.get_content_type() == "text/html" for inner in part.walk()):
        return [inner for inner in parts if inner.get_content_type() != "text/plain"]
    return parts
