"""A PDF's own page numbers, its tables and its scans."""

import io

import pytest
from pypdf import PdfReader, PdfWriter
from pypdf.generic import ArrayObject, DecodedStreamObject, DictionaryObject, NameObject, NumberObject

from roma_engine import Call, FunctionModel, Reply, ToolError, ToolkitConfig, Traits, solve
from roma_toolkits.files import toolkit as files
from roma_toolkits.files.library import documents
from roma_toolkits.formats.pdfs.scans import page_image
from roma_toolkits.formats.text import extract
from tests.outside import program
from tests.toolkits.pdf import pdf

NO_OCR = {"ocr_language": ""}


@pytest.fixture(scope="module")
def partly_scanned():
    """Page 1 has text, and page 2 is a picture of the words "Invoice total 4821"."""
    png = page_image(pdf([("Invoice total 4821", 72, 600, 30)]), "a.pdf", 1)
    writer = PdfWriter(clone_from=PdfReader(io.BytesIO(pdf("Cover letter", ""))))
    writer.pages[1]["/Resources"][NameObject("/XObject")] = DictionaryObject(
        {NameObject("/Scan"): writer._add_object(as_picture(png))}
    )
    drawing = DecodedStreamObject()
    drawing.set_data(b"612 0 0 792 0 0 cm /Scan Do")
    writer.pages[1].replace_contents(drawing)
    writer.write(output := io.BytesIO())
    return output.getvalue()


def as_picture(png):
    """PDF takes a PNG's compressed rows as they are. Opaque RGBA is read as CMYK, which only changes its colours."""
    width, height = (int.from_bytes(png[start : start + 4]) for start in (16, 20))
    colours = {0: 1, 2: 3, 6: 4}[png[25]]
    rows = b""
    position = 8
    while position < len(png):
        size = int.from_bytes(png[position : position + 4])
        if png[position + 4 : position + 8] == b"IDAT":
            rows += png[position + 8 : position + 8 + size]
        position += size + 12

    def entries(**values):
        return {
            NameObject(f"/{key}"): NumberObject(value) if isinstance(value, int) else NameObject(f"/{value}")
            for key, value in values.items()
        }

    picture = DecodedStreamObject()
    picture.set_data(rows)
    space = {1: "DeviceGray", 3: "DeviceRGB", 4: "DeviceCMYK"}[colours]
    picture.update(entries(Subtype="Image", Width=width, Height=height, BitsPerComponent=8, ColorSpace=space))
    picture.update(entries(Filter="FlateDecode"))
    picture[NameObject("/DecodeParms")] = DictionaryObject(entries(Predictor=15, Colors=colours, Columns=width))
    if colours == 4:
        picture[NameObject("/Decode")] = ArrayObject(map(NumberObject, [1, 0] * 4))
    return picture


def test_a_table_drawn_by_column_is_read_by_row():
    rows = [[f"Firm{number}", f"Town{number}", str(number * 11)] for number in range(8)]
    pieces = [(row[x], 72 + 150 * x, 700 - 14 * y, 10) for x in range(3) for y, row in enumerate(rows)]
    assert [line.split() for line in extract(pdf(pieces)).text.splitlines()[1:]] == rows


def test_text_drawn_twice_is_read_once():
    shadowed = [("Total 120", 72, 700, 12), ("Total 120", 72.4, 699.7, 12)]
    repeated = [("Total 120", 72, 680, 12)]
    assert extract(pdf(shadowed + repeated)).text == "[PDF page 1]\nTotal 120\nTotal 120"


async def test_reads_hits_and_sources_have_the_real_page(use, context, tmp_path):
    pages = [f"Filler {number}. " + "word " * 500 for number in range(1, 10)]
    pages[6] = "The penalty is nine percent. " + "word " * 500
    await context.write("a.pdf", pdf(*pages))
    kit = documents.toolkit(ToolkitConfig(tmp_path / "root/home", (), {}))
    read = await use("read", path="a.pdf", pdf_page=7)
    matched = await use("search", pattern="penalty")
    ranked = await context.use(kit, "search", query="penalty")
    for result in (read, matched, ranked, await context.use(kit, "read", place=ranked.data[0]["place"])):
        assert "nine percent" in result.text and "page 7" in result.text and "Filler" not in result.text
        assert [(source.uri, source.page_count) for source in result.sources] == [("workspace:a.pdf#page=7", 9)]
    assert matched.data[0]["pdf_page"] == 7

    second = await use("read", path="a.pdf", page=2)
    assert second.text.startswith("[PDF page 3] (continued)")
    assert [source.uri[-1] for source in second.sources] == ["3", "4", "5", "6"][: len(second.sources)]
    with pytest.raises(ToolError, match="no page 10"):
        await use("read", path="a.pdf", pdf_page=10)


async def test_without_ocr_a_scan_is_named_and_shown(use, context, partly_scanned):
    await context.write("a.pdf", partly_scanned)
    cover, scan = (await use("items", NO_OCR, path="a.pdf", by="page")).items
    assert not cover.error and scan.content is None and "Page 2 of a.pdf is a scan" in scan.error
    whole = await use("items", NO_OCR, path="a.pdf")
    assert whole.items[0].is_partial and "Page 2" in whole.gaps[0].reason
    assert "Page 2 of a.pdf" in (await use("search", NO_OCR, pattern="4821")).text
    [image] = (await use("read", NO_OCR, path="a.pdf", pdf_page=2)).images
    assert (context.folder / image).read_bytes().startswith(b"\x89PNG")


async def test_ocr_reads_a_scan(use, context, partly_scanned):
    program("tesseract")  # Its package brings the data for English.
    await context.write("a.pdf", partly_scanned)
    listed = await use("items", path="a.pdf", by="page")
    assert "OCR" in listed.items[1].content and "Invoice total 4821" in listed.items[1].content
    assert not listed.gaps
    assert (await use("search", pattern="4821")).data[0]["pdf_page"] == 2


@pytest.mark.parametrize(("vision", "status"), [(True, "completed"), (False, "partial")])
async def test_a_scan_is_a_gap_unless_the_model_sees_it(tmp_path, partly_scanned, vision, status):
    async def reply(request):
        if request.role == "atomizer":
            return '{"atomic": true}'
        if request.messages[-1].role == "user" and len(request.messages) <= 2:
            return Reply(calls=[Call(id="1", name="files__read", arguments={"path": "a.pdf", "pdf_page": 2})])
        return f"Images: {sum(len(message.images or ()) for message in request.messages)}"

    (tmp_path / "a.pdf").write_bytes(partly_scanned)
    kit = files.toolkit(ToolkitConfig(tmp_path / "home", (tmp_path,), NO_OCR))
    result = await solve("Read it", FunctionModel(reply, traits=Traits(vision=vision)), toolkits=[kit], verify="off")
    assert (result.status, result.text) == (status, f"Images: {int(vision)}")
