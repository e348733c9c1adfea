"""Blocks as one HTML file that holds its own pictures, runs no script and loads nothing."""

from base64 import b64encode
from collections.abc import Sequence
from html import escape

from roma_toolkits.report.documents import blocks
from roma_toolkits.report.documents.blocks import Block, Document, Span
from roma_toolkits.report.output import ACCENT, LINK, MUTED, RULE, TINT, Output, Paper

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_SHORT_LINE = 20  # Characters. Beside a column of prose, a browser would break even a date.
_TAGS = {"code": "code", "bold": "strong", "italic": "em", "strike": "s"}
_STYLE = f"""
body {{ max-width: 46rem; margin: 3rem auto; padding: 0 1.25rem; color: #1B1F24; background: white;
  font: 17px/1.5 Calibri, Carlito, system-ui, sans-serif; overflow-wrap: break-word }}
h1, h2, h3, h4, h5, h6 {{ color: #{ACCENT}; line-height: 1.2; margin: 1.4em 0 .4em; break-after: avoid }}
h1 {{ font-size: 2.1em; margin: 0 0 .6em; padding-bottom: .3em; border-bottom: 2px solid }}
p {{ margin: 0 0 .75em }}
li > p, td > p, th > p {{ margin: .15em 0 }}
a {{ color: #{LINK}; text-decoration: none }}
sup {{ line-height: 0; font-size: .7em }}
code, pre {{ font: .82em/1.45 Consolas, ui-monospace, monospace; background: #{TINT} }}
pre {{ padding: .8em 1em; white-space: pre-wrap }}
blockquote {{ margin: 1em 0; padding-left: 1em; border-left: 3px solid #{RULE}; color: #{MUTED} }}
hr {{ border: 0; border-top: 1px solid #{RULE} }}
.table {{ overflow-x: auto; margin: 1em 0 }}
table {{ width: 100%; border-collapse: collapse; font-size: .9em }}
th, td {{ padding: .25em .6em; vertical-align: top; border-bottom: 1px solid #{RULE} }}
th {{ background: #{ACCENT}; color: white; print-color-adjust: exact }}
figure {{ margin: 1.2em 0; text-align: center; break-inside: avoid }}
img {{ max-width: 100% }}
figcaption {{ color: #{MUTED}; font-size: .88em }}
.references {{ font-size: .88em }}
:target {{ background: #{TINT} }}
@page {{ @bottom-right {{ content: counter(page) " / " counter(pages); font: 9pt sans-serif; color: #{MUTED} }} }}
"""


def write(document: Document, paper: Paper) -> Output:
    lines = [
        "<!doctype html>",
        f'<html lang="{document.language}">',
        '<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(document.title)}</title>",
        f"<style>{_STYLE}@page {{ size: {paper} }}</style>",
        '<body dir="auto">',
        _blocks(document.blocks),
    ]
    if document.references:
        numbered = enumerate(document.references, 1)
        entries = [f'<li id="reference{number}">{_spans(spans)}</li>' for number, spans in numbered]
        lines += ['<ol class="references">', *entries, "</ol>"]
    return Output("\n".join([*lines, "</body></html>\n"]).encode())


def _blocks(content: Sequence[Block]) -> str:
    return "\n".join(map(_block, content))


def _block(block: Block) -> str:
    match block:
        case blocks.Heading(level, spans):
            tag = f"h{min(level + 1, 6)}"
            return f"<{tag}>{_spans(spans)}</{tag}>"
        case blocks.Paragraph(spans):
            return f"<p>{_spans(spans)}</p>"
        case blocks.Code(text):
            return f"<pre>{escape(text)}</pre>"
        case blocks.Quote(inner):
            return f"<blockquote>{_blocks(inner)}</blockquote>"
        case blocks.Listing(start, items):
            inside = "\n".join(f"<li>{_blocks(item)}</li>" for item in items)
            return f"<ul>{inside}</ul>" if start is None else f'<ol start="{start}">{inside}</ol>'
        case blocks.Table(columns, rows):
            header = _row("th", rows[0], columns)
            body = "\n".join(_row("td", row, columns) for row in rows[1:])
            return f'<div class="table"><table><thead>{header}</thead>\n<tbody>{body}</tbody></table></div>'
        case blocks.Picture():
            source = f"data:{block.media_type};base64,{b64encode(block.content).decode()}"
            caption = escape(block.caption)
            image = f'<img src="{source}" alt="{caption}" style="width: {block.width:.0f}pt">'
            return f"<figure>{image}<figcaption>{caption}</figcaption></figure>"
        case blocks.Rule():
            return "<hr>"


def _row(tag: str, cells: list[list[Block]], columns: list[blocks.Column]) -> str:
    pairs = zip(cells, columns, strict=True)
    inside = "".join(f'<{tag} style="{_cell_style(column)}">{_blocks(cell)}</{tag}>' for cell, column in pairs)
    return f"<tr>{inside}</tr>"


def _cell_style(column: blocks.Column) -> str:
    style = f"text-align: {column.alignment}"
    if column.longest_line <= _SHORT_LINE:
        style += "; white-space: nowrap"
    return style


def _spans(spans: Sequence[Span]) -> str:
    return "".join(map(_span, spans))


def _span(span: Span) -> str:
    markup = escape(span.text).replace("\n", "<br>")
    if span.reference:
        return f'<sup><a href="#reference{span.reference}">{markup}</a></sup>'
    for style, tag in _TAGS.items():
        if getattr(span, style):
            markup = f"<{tag}>{markup}</{tag}>"
    return f'<a href="{escape(span.link)}" rel="noreferrer">{markup}</a>' if span.link else markup
