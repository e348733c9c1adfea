"""Small PDFs with a text layer."""

import io

from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DecodedStreamObject, DictionaryObject, NameObject, create_string_object


def pdf(*pages, title="", password=None, fields=None):
    """A page is a line of text, or a list of (text, x, y, size). `\\256` is the ligature fi."""

    def dictionary(**entries):
        return DictionaryObject(
            {NameObject(f"/{k}"): NameObject(f"/{v}") if type(v) is str else v for k, v in entries.items()}
        )

    writer = PdfWriter()
    for text in pages:
        page = writer.add_blank_page(612, 792)
        font = dictionary(Type="Font", Subtype="Type1", BaseFont="Helvetica", Encoding="StandardEncoding")
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
        stream = DecodedStreamObject()
        pieces = [(text, 72, 720, 12)] if isinstance(text, str) else text
        stream.set_data(" ".join(f"BT /F1 {size} Tf {x} {y} Td ({t}) Tj ET" for t, x, y, size in pieces).encode())
        page.replace_contents(stream)
    if fields:
        filled = (dictionary(FT="Tx", T=create_string_object(k), V=create_string_object(v)) for k, v in fields.items())
        writer.root_object[NameObject("/AcroForm")] = dictionary(Fields=ArrayObject(map(writer._add_object, filled)))
    writer.add_metadata({"/Title": title})
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(output := io.BytesIO())
    return output.getvalue()
