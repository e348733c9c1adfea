"""Small PDFs with a text layer."""

import io

from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def pdf(*pages, title="", password=None):
    def dictionary(**entries):
        return DictionaryObject(
            {NameObject(f"/{k}"): NameObject(f"/{v}") if isinstance(v, str) else v for k, v in entries.items()}
        )

    writer = PdfWriter()
    for text in pages:
        page = writer.add_blank_page(612, 792)
        font = dictionary(Type="Font", Subtype="Type1", BaseFont="Helvetica")
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
        stream = DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf 72 720 Td ({text}) Tj ET".encode())
        page.replace_contents(stream)
    writer.add_metadata({"/Title": title})
    if password is not None:
        writer.encrypt(password, "owner")
    writer.write(output := io.BytesIO())
    return output.getvalue()
