"""Japanese, Korean and Chinese. They share characters and draw them differently, so a file must say which it is in."""

import re
import unicodedata

EAST_ASIAN = "\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef"
"""For use in a character class: their letters and their punctuation."""

FONTS = {
    "ja": ["Yu Gothic", "Hiragino Sans", "Noto Sans CJK JP", "Noto Sans JP"],
    "ko": ["Malgun Gothic", "Apple SD Gothic Neo", "Noto Sans CJK KR", "Noto Sans KR"],
    "zh": ["Microsoft YaHei", "PingFang SC", "Noto Sans CJK SC", "Noto Sans SC"],
}
"""The usual sans-serif of Windows, macOS and Linux."""

_SCRIPTS = {"ja": re.compile("[ぁ-ゖァ-ヺ]"), "ko": re.compile("[가-힣]"), "zh": re.compile("[一-鿿]")}
_LEAST_SHARE = 0.1  # Of a text's characters. Fewer are names or quotations in a text of another language.


def language_of(text: str) -> str:
    """`ja`, `ko` or `zh` if the text is mainly in one of them, and otherwise empty."""
    if len(re.findall(f"[{EAST_ASIAN}]", text)) < len(text) * _LEAST_SHARE:
        return ""
    return script_of(text)


def script_of(text: str) -> str:
    """Which of the three any of the text is in. Chinese characters by themselves are taken for Chinese."""
    return next((language for language, script in _SCRIPTS.items() if script.search(text)), "")


def display_width(line: str) -> int:
    """In Latin characters. One of these languages' characters takes two."""
    if line.isascii():
        return len(line)
    return len(line) + sum(unicodedata.east_asian_width(character) in "WF" for character in line)
