"""What reading files costs as they grow. The work is done in this process, so that its CPU time can be measured."""

import tempfile
import time
from pathlib import Path

from roma_toolkits.files.items import CHUNK_CHARACTERS, Request, list_items
from roma_toolkits.files.reader import Reader
from roma_toolkits.paths import PathGuard
from tests.toolkits.pdf import pdf

LINES_A_PAGE = 40


def seconds_to_list(files, by, expected):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for file_name, content in files.items():
            (folder / file_name).write_bytes(content)
        started = time.process_time()
        result = list_items(PathGuard(folder), Reader("", folder, 600), Request(".", by, CHUNK_CHARACTERS, False, 600))
        seconds = time.process_time() - started
    assert sum(bool(item.content) for item in result.items) == expected
    return seconds


def page(number):
    words = "Page {}, line {}: the supplier delivers within thirty days of each order."
    return [(words.format(number, line), 72, 740 - 16 * line, 11) for line in range(LINES_A_PAGE)]


async def long_pdf():
    """PDFs of 100 and 1,000 pages of 40 lines, listed by page."""
    seconds = {
        count: seconds_to_list({"a.pdf": pdf(*map(page, range(count)))}, "page", count) for count in (5, 100, 1000)
    }
    return {"s of CPU for 1,000 pages": seconds[1000], "1,000 pages / 100 pages": seconds[1000] / seconds[100]}


async def many_files():
    """1,000 and 10,000 text files of 1 kB with accents, listed by file."""
    seconds = {}
    for count in (5, 1000, 10_000):  # The first loads the libraries.
        files = {f"{number}.txt": f"Order {number} for the café.\n".encode() * 40 for number in range(count)}
        seconds[count] = seconds_to_list(files, "file", count)
    return {"s of CPU for 10,000 files": seconds[10_000], "10,000 files / 1,000 files": seconds[10_000] / seconds[1000]}
