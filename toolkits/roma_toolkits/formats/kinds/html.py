"""HTML as Markdown, with its headings, lists and tables."""

import re
from typing import Any

from roma_toolkits.formats.document import Document, Unread, markdown_table

_MAX_COLUMN_SPAN = 1_000  # As in browsers.
_HEADINGS = ("h1", "h2", "h3", "h4", "h5", "h6")
_PARAGRAPHS = {"p", "blockquote", "table", "figure", "hr", "dl", "article", "section", *_HEADINGS}
_LINES = {"div", "br", "li", "ul", "ol", "tr", "td", "th", "dt", "dd", "caption", "figcaption", "address", "option"}
_LINES |= {"header", "footer", "main", "aside", "nav", "form", "fieldset", "legend", "summary", "details", "center"}
_STRUCK = ("del", "s", "strike")
_NOT_TEXT = "//script | //style | //template | //title | //svg | //comment() | //processing-instruction()"
_MENUS = "//nav | //*[@role='navigation']"
_AROUND_A_PAGE = (
    "(//footer | //aside | //*[@role='banner' or @role='contentinfo' or @role='search'])"
    "[not(ancestor::main or ancestor::article or ancestor::table or .//table or .//main)]"
)
_MAIN = "//main | //*[@role='main']"
_OWN_ROWS = "./tr | ./*[not(self::table or self::tr)]/tr"
_SPACE = re.compile(r"[ \t\r\n\f]+")


def read_html(markup: str, label: str, is_web_page: bool = False, leave_out: str = "") -> Document:
    """All that a file says but its menus. A page from the web is also freed of what surrounds its main text.

    `leave_out` is an XPath of more elements to drop.
    """
    from lxml import etree, html

    parser = html.HTMLParser(encoding="utf-8", huge_tree=True)
    # Browsers show what follows a closing tag of the page, and lxml would drop it.
    unclosed = re.sub(r"(?i)</(html|body)\s*>", "", markup)
    try:
        tree = html.document_fromstring(unclosed.encode(errors="replace"), parser)
    except etree.ParserError:  # It has no element and no text.
        return Document("", "", is_reduced=True)
    unread: tuple[Unread, ...] = ()
    if parser.error_log.filter_from_fatals():
        unread = (Unread(f"The end of {label} is unread, as its markup is nested too deeply."),)
    title = " ".join(tree.xpath("string(//title[not(ancestor::svg)])").split())
    _drop(tree, f"{_NOT_TEXT} | ({_MENUS})[not(.//main or .//h1)]")
    if leave_out:
        _drop(tree, leave_out)
    text = _main_text(tree) if is_web_page else _markdown(tree)
    return Document(title, text, unread=unread, is_reduced=True)


def _drop(tree: Any, xpath: str) -> None:
    for element in tree.xpath(xpath):
        if element.getparent() is not None:
            element.drop_tree()


def _main_text(tree: Any) -> str:
    """trafilatura finds an article well, but mangles tables and may lose headings. Then the whole page is safer."""
    _drop(tree, _AROUND_A_PAGE)
    mains = tree.xpath(_MAIN)
    if len(mains) == 1 and (text := _markdown(mains[0])):
        return text
    whole = _markdown(tree)
    if any(map(_is_data_table, tree.iter("table"))):
        return whole
    import trafilatura

    headings = [" ".join(heading.text_content().split()) for heading in tree.iter("h1", "h2")]
    article = trafilatura.extract(tree, output_format="markdown", favor_recall=True)
    return article if article and all(heading in article for heading in headings) else whole


class _Writer:
    """Collects text, and puts the line ends that blocks ask for only between two pieces of it."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.prefix = ""
        """What starts the next text, such as a list's bullet."""
        self._separator = ""

    def end_line(self, count: int) -> None:
        if not self.prefix and count > self._separator.count("\n"):
            self._separator = "\n" * count

    def write(self, text: str | None) -> None:
        text = _SPACE.sub(" ", text or "")
        if text.startswith(" "):
            self._separator = self._separator or " "
        self.write_as_is(text.strip(" "))
        if text.endswith(" "):
            self._separator = self._separator or " "

    def write_as_is(self, text: str) -> None:
        if text:
            self.parts += [self._separator, self.prefix, text]
            self._separator = ""
            self.prefix = ""


def _markdown(root: Any) -> str:
    from lxml import etree

    writer = _Writer()
    walk = etree.iterwalk(root, events=("start", "end"))
    for event, element in walk:
        if event == "end" and element.tag in ("li", *_HEADINGS):
            writer.prefix = ""
        if element.tag in _PARAGRAPHS:
            writer.end_line(2)
        elif element.tag in _LINES:
            writer.end_line(1)
        if element.tag in _STRUCK:  # An old price and a new one are not one number.
            writer.write("~~")
        if event == "end":
            writer.write(None if element is root else element.tail)
        elif element.tag == "pre" or (element.tag == "table" and _is_data_table(element)):
            writer.end_line(2)
            writer.write_as_is(_code(element) if element.tag == "pre" else _table(element))
            writer.end_line(2)
            walk.skip_subtree()
        else:
            _open(element, writer)
    return "".join(writer.parts).strip()


def _open(element: Any, writer: _Writer) -> None:
    if element.tag in _HEADINGS:
        writer.prefix = "#" * int(element.tag[1]) + " "
    elif element.tag == "li":
        writer.prefix = _bullet(element)
    elif element.tag == "sup" and element.text_content()[:1].isalnum():  # 10 and a raised 3 are not 103.
        writer.write("^")
    elif element.tag == "img" and element.get("alt"):
        writer.write(f" {element.get('alt')} ")
    writer.write(element.text)


def _bullet(item: Any) -> str:
    """A numbered item stores its number, so that the next one need not count from the top."""
    indent = "  " * len(list(item.iterancestors("li")))
    parent = item.getparent()
    if parent.tag != "ol":
        return f"{indent}- "
    number = _integer(item, "value", _integer(parent, "data-next", _integer(parent, "start", 1)))
    parent.set("data-next", str(number + 1))
    return f"{indent}{number}. "


def _integer(element: Any, attribute: str, default: int) -> int:
    digits = re.match(r"\s*([0-9]{1,9})", element.get(attribute, ""))
    return int(digits[1]) if digits else default


def _code(element: Any) -> str:
    for line_break in element.iter("br"):
        line_break.tail = "\n" + (line_break.tail or "")
    code = element.text_content().strip("\n")
    return f"```\n{code}\n```"


def _is_data_table(table: Any) -> bool:
    """Old pages and e-mail use tables for layout, with a whole article in one cell."""
    cells = table.xpath(f"({_OWN_ROWS})/*[self::td or self::th]")
    if table.get("role") == "presentation" or not cells:
        return False
    if any(cell.tag == "th" for cell in cells):
        return True
    return len(cells) > 1 and not table.xpath(".//table | .//h1 | .//h2")


def _table(table: Any) -> str:
    """A cell that spans rows is repeated in each, so that every row reads alone and keeps its columns."""
    rows = table.xpath(_OWN_ROWS)
    grid: list[dict[int, str]] = [{} for _ in rows]
    for index, row in enumerate(rows):
        cells = row.xpath("./td | ./th")
        column = 0
        for cell in cells:
            while column in grid[index]:
                column += 1
            text = _cell_text(cell)
            width = min(_integer(cell, "colspan", 1) or 1, _MAX_COLUMN_SPAN)
            height = _integer(cell, "rowspan", 1) or len(rows)
            names_each_column = cell.tag == "th" and len(cells) > 1
            for spanned in grid[index : index + height]:
                spanned.update(dict.fromkeys(range(column, column + width), text if names_each_column else ""))
                spanned[column] = text
            column += width
    used = sorted({column for cells in grid for column, text in cells.items() if text})
    lines = [[cells.get(column, "") for column in used] for cells in grid if any(cells.values())]
    captions = [_markdown(caption) for caption in table.findall("caption")]
    return "\n\n".join([*captions, markdown_table(lines)] if lines else captions)


def _cell_text(cell: Any) -> str:
    lines = [line.strip().removeprefix("- ") for line in _markdown(cell).split("\n")]
    return "; ".join(line for line in lines if line.strip("|- ") or line == "-")
