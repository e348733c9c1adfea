"""Sizes on a page, in points. Word and PDF share them, so that the two look alike."""

from typing import NamedTuple

from roma_toolkits.report.documents.blocks import Picture, Table

CELL_PADDING = 5.0
_TABLE_FONT = 9.5
_SMALLEST_FONT = 6.5
_CHARACTER_WIDTH = 0.56  # Of the font's size. It allows for bold type and digits.
_LONGEST_UNBROKEN = 22  # A longer word, such as an address, is broken before other columns are squeezed.
_LONGEST_LINE = 70
_TALLEST_PICTURE = 520.0


class TableLayout(NamedTuple):
    font_size: float
    widths: list[float]
    capacities: list[int]
    """How many characters fit on one line of each column."""


def lay_out_table(table: Table, width: float) -> TableLayout:
    """Each column gets room for its longest word, in smaller type if need be. The rest goes where lines would wrap."""
    least = [min(max(column.longest_word, 2), _LONGEST_UNBROKEN) for column in table.columns]
    most = [min(max(column.longest_line, 2), _LONGEST_LINE) for column in table.columns]
    room = max(width - 2 * CELL_PADDING * len(least), width / 4)
    font_size = max(min(room / sum(least) / _CHARACTER_WIDTH, _TABLE_FONT), _SMALLEST_FONT)
    font_size = int(font_size * 2) / 2  # Word has only half points.
    characters = room / font_size / _CHARACTER_WIDTH

    if characters <= sum(least):
        shares = [float(need) for need in least]
    elif characters >= sum(most):
        shares = [float(wish) for wish in most]
    else:
        granted = (characters - sum(least)) / (sum(most) - sum(least))
        shares = [need + (wish - need) * granted for need, wish in zip(least, most, strict=True)]
    fractions = [share / sum(shares) for share in shares]
    padding = (width - room) / len(fractions)
    widths = [room * fraction + padding for fraction in fractions]
    return TableLayout(font_size, widths, [max(round(characters * fraction), 1) for fraction in fractions])


def picture_width(picture: Picture, width: float) -> float:
    """Its own width, or less if it would not fit the page."""
    return min(picture.width, width, _TALLEST_PICTURE * picture.width / picture.height)
