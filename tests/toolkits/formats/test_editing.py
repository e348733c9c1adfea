"""An edit changes only what it says."""

import random

import pytest

from roma_engine import ToolError
from roma_toolkits.formats.editing import replace_once, rewrite

PROSE = "Le café de la gare est fermé à cause des travaux d'été.\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("last", ["", "\n"])
def test_the_encoding_the_line_ends_and_the_last_byte_stay(encoding, line_end, last):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    edited = replace_once(saved(f"{PROSE}one\ntwo{last}"), "a", "one\ntwo", "one\nété\nthree")
    assert edited == saved(f"{PROSE}one\nété\nthree{last}")
    assert rewrite(saved(PROSE), "a", "déjà\nvu\n") == saved("déjà\nvu\n")


def test_with_mixed_line_ends_only_the_replaced_word_differs():
    chance = random.Random(1)
    for _ in range(200):
        ends = [chance.choice(["\n", "\r\n"]) for _ in range(6)]
        content = "".join(f"w{number}{end}" for number, end in enumerate(ends)).encode()
        old = "\n".join(f"w{number}" for number in range(chance.randint(0, 3), chance.randint(4, 6)))
        assert replace_once(content, "a", old, old.replace("w3", "x")) == content.replace(b"w3", b"x")


def test_bytes_that_are_in_no_encoding_survive():
    content = "é = 1\n".encode() + b"# \xff\x81\x8d\nname = 2\n"
    assert replace_once(content, "a", "name", "other") == content.replace(b"name", b"other")


@pytest.mark.parametrize(
    ("content", "old", "new", "message"),
    [
        (b"a = 1\nif x:\n\treturn total\n", "if x:\n    return total", "y", "line 2:\nif x:\n\treturn total"),
        (b"x = 1\ny\nx = 1\n", "x = 1", "y", "more than once.*\n1: x = 1\n3: x = 1"),
        (b"aaa", "aa", "b", "more than once"),
        (b"a", "", "b", "is empty"),
        (b"a", "a", "a", "the same"),
        (b"\x89PNG\0\0\0\x01a", "a", "b", "binary"),
        (PROSE.encode("cp1252"), "gare", "駅", "which has no"),
    ],
)
def test_a_doubtful_edit_is_refused_with_what_would_help(content, old, new, message):
    with pytest.raises(ToolError, match=message):
        replace_once(content, "a", old, new)
