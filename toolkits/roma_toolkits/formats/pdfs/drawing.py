"""Watches the operators that draw a page, for text that is drawn twice and for signs of a scan."""

import math
from collections import defaultdict
from typing import Any

_SHOWS_TEXT = (b"Tj", b"TJ")
_MOVES_TEXT = (b"BT", b"Td", b"TD", b"Tm", b"T*", b"'", b'"')
_PICTURES = (b"Do", b"INLINE IMAGE")
_SAME_PLACE = 0.1  # As a share of the font size. Even a narrow letter is twice as wide.
_PLACES_COMPARED = 300  # For one string. It bounds the time on a page that is drawn a letter at a time.
_STAMP_CHARACTERS = 200  # A scanner or a registry may add this much real text to a scanned page.
_OUTLINE_CURVES = 500  # With this many curves and no text, the letters were probably turned into shapes.


def position(page_matrix: list[float], text_matrix: list[float], size: float) -> tuple[float, float, float]:
    """Where text starts on the page, and its font size there."""
    x = text_matrix[4] * page_matrix[0] + text_matrix[5] * page_matrix[2] + page_matrix[4]
    y = text_matrix[4] * page_matrix[1] + text_matrix[5] * page_matrix[3] + page_matrix[5]
    return x, y, abs(size) * math.hypot(*text_matrix[2:4]) * math.hypot(*page_matrix[2:4])


class Drawing:
    def __init__(self) -> None:
        self._places: list[defaultdict[str, list[tuple[float, float]]]] = [defaultdict(list)]
        """Where each string was drawn. A form, which is a page within the page, has coordinates of its own."""
        self._font_size = 0.0
        self._since_move = 0
        self._pictures = 0
        self._picture_area = 0.0
        self._curves = 0

    def before(self, operator: bytes, operands: Any, page_matrix: list[float], text_matrix: list[float]) -> None:
        """pypdf calls this before each operator. Shadows and false bold repeat a string, and the repeat is emptied."""
        if operator in _SHOWS_TEXT and operands:
            self._since_move += 1
            if self._is_repeat(operands[0], *position(page_matrix, text_matrix, self._font_size)):
                operands[0] = b"" if operator == b"Tj" else []
        elif operator in _MOVES_TEXT:
            self._since_move = 0
        elif operator == b"Tf" and len(operands) > 1:
            self._font_size = float(operands[1])
        elif operator == b"c":
            self._curves += 1
        elif operator in _PICTURES:
            self._pictures += 1
            self._picture_area += abs(page_matrix[0] * page_matrix[3] - page_matrix[1] * page_matrix[2])
            self._places.append(defaultdict(list))

    def after(self, operator: bytes, *_: Any) -> None:
        if operator in _PICTURES:
            self._places.pop()

    def is_scan(self, text: str, page_area: float) -> bool:
        if not text.strip():
            return self._pictures > 0 or self._curves > _OUTLINE_CURVES
        return len(text) < _STAMP_CHARACTERS and self._picture_area > abs(page_area) / 2

    def _is_repeat(self, string: Any, x: float, y: float, size: float) -> bool:
        # Strings that follow each other with no move between them may be reported at one position.
        places = self._places[-1][f"{self._since_move} {string!r}"]
        if any(math.dist(place, (x, y)) < size * _SAME_PLACE for place in places[-_PLACES_COMPARED:]):
            return True
        places.append((x, y))
        return False
