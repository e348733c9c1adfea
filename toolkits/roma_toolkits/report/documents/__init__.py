"""Markdown as a Word, PDF or HTML document. It is read into blocks once, and each form has a writer for them."""

from importlib import import_module
from pathlib import Path

from roma_engine import ToolError
from roma_toolkits.report.documents.blocks import Draft
from roma_toolkits.report.output import Output

__all__ = ["SUFFIXES", "Draft", "write_document"]

_WRITERS = {".docx": "word", ".pdf": "pdf", ".html": "html", ".htm": "html"}  # Each is imported when it is needed.
SUFFIXES = tuple(_WRITERS)
MAX_CHARACTERS = 2_000_000


def write_document(draft: Draft) -> Output:
    from roma_toolkits.report.documents.markdown import read_markdown

    if not draft.markdown.strip():
        raise ToolError("The document is empty. Give its whole text as Markdown.")
    if len(draft.markdown) > MAX_CHARACTERS:
        raise ToolError(f"A document can have at most {MAX_CHARACTERS:,} characters. Split it.")
    name = Path(draft.name)
    document = read_markdown(draft)
    if document.missing_images and not draft.is_final:
        raise ToolError("\n".join(["Nothing was written.", *document.missing_images]) + ".")
    writer = import_module(f"{__name__}.{_WRITERS[name.suffix.lower()]}")
    output: Output = writer.write(document, draft.paper)
    notes = [*document.missing_images, *output.notes]
    if document.unknown_marks and not draft.is_final:
        notes.append(
            f"In this file, {' '.join(document.unknown_marks[:10])} point to no source. If they are citations, write "
            "it again with each as a link, or as [^name] with a line `[^name]: title, address`"
        )
    return Output(output.content, notes)
