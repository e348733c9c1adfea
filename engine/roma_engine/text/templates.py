"""Filling `{name}` and `{name.field}` in goals and arguments. Braces around any other word stay as they are.

In SQL, Python and shell commands a value is quoted for the place where it stands, so it can never become code.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_PLACEHOLDER = re.compile(r"\{(\w+(?:\.[^{}\n]{1,200})?)\}")
_STARTS_AS_SQL = re.compile(r"\s*(select|with|from|insert|update|delete)\s", re.IGNORECASE)

Values = Mapping[str, Any]
"""By what stands between the braces, such as `item` or `item.name`."""


def placeholders(template: Any) -> set[str]:
    """What stands between braces anywhere in a JSON value's strings."""
    if isinstance(template, dict):
        template = list(template.values())
    if isinstance(template, list):
        return {name for inner in template for name in placeholders(inner)}
    return set(_PLACEHOLDER.findall(template)) if isinstance(template, str) else set()


def fill(template: Any, values: Values, key: str = "") -> Any:
    """Fill every string in a JSON value. A string that is only a placeholder takes the value with its type.

    The `key` under which a string stands tells its language.
    """
    if isinstance(template, dict):
        return {name: fill(inner, values, name) for name, inner in template.items()}
    if isinstance(template, list):
        return [fill(inner, values, key) for inner in template]
    if not isinstance(template, str):
        return template
    whole = _PLACEHOLDER.fullmatch(template)
    if whole and whole[1] in values:
        return values[whole[1]]
    language = _language_of(key, template)
    if language is _SQL:
        return _fill_sql(template, values)
    return _fill_code(template, values, language) if language else fill_text(template, values)


def fill_text(template: str, values: Values) -> str:
    return _replace(template, values, as_text)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _replace(template: str, values: Values, write: Callable[[Any], str]) -> str:
    def written(placeholder: re.Match[str]) -> str:
        return write(values[placeholder[1]]) if placeholder[1] in values else placeholder[0]

    return _PLACEHOLDER.sub(written, template)


@dataclass(frozen=True)
class _Language:
    strings: re.Pattern[str]
    """Matches a comment, or a string with its opening as the group `open`."""
    literal: Callable[[Any], str]
    """Writes a value where it stands by itself."""
    within: Callable[[str, str], str]
    """Writes a text inside the string that has this opening."""


def _fill_code(template: str, values: Values, language: _Language) -> str:
    pieces = []
    position = 0
    for match in language.strings.finditer(template):
        pieces.append(_replace(template[position : match.start()], values, language.literal))
        if match["open"]:
            pieces.append(_fill_string(match[0], match["open"], values, language))
        else:
            pieces.append(match[0])  # In a comment, a value with a line break would end the comment.
        position = match.end()
    pieces.append(_replace(template[position:], values, language.literal))
    return "".join(pieces)


def _fill_string(string: str, opening: str, values: Values, language: _Language) -> str:
    return _replace(string, values, lambda value: language.within(as_text(value), opening))


def _fill_sql(template: str, values: Values) -> str:
    """A row of one column stands for its cell. A null is NULL even between quotes, and so matches no name."""
    cells = {}
    for name, value in values.items():
        cells[name] = value
        if name == "item" and isinstance(value, dict) and len(value) == 1:
            [cells[name]] = value.values()
    nulls = {f"'{{{name}}}'" for name, cell in cells.items() if cell is None}
    template = _SQL.strings.sub(lambda string: "NULL" if string[0] in nulls else string[0], template)
    return _fill_code(template, cells, _SQL)


def _sql_literal(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return json.dumps(value).upper()
    if isinstance(value, int | float):
        return f"({value})" if value < 0 else str(value)  # After a minus, another would start a comment.
    return "'" + as_text(value).replace("'", "''") + "'"


def _within_sql(text: str, opening: str) -> str:
    if opening.startswith("$"):
        return f"{opening} || {_sql_literal(text)} || {opening}"
    if opening.lower() == "e'":
        text = text.replace("\\", "\\\\")
    quote = opening[-1]
    return text.replace(quote, quote * 2)


def _python_literal(value: Any) -> str:
    is_negative = isinstance(value, int | float) and value < 0
    return f"({value!r})" if is_negative else repr(value)


def _within_python(text: str, opening: str) -> str:
    """Adjacent strings are one in Python, so the text needs no escapes that depend on a raw or f prefix."""
    closing = opening.lstrip("rRfFuUbB")
    return f"{closing} {text!r} {opening}"


def _within_shell(text: str, opening: str) -> str:
    return f"{opening}{shlex.quote(text)}{opening}"


_SQL = _Language(
    re.compile(
        r"""--[^\n]*|/\*.*?\*/|(?=(?P<open>\b[eE]'|'|"|\$\w*\$))"""
        r"""(?:[eE]'(?:[^'\\]|\\.|'')*+'|'(?:[^']|'')*+'|"(?:[^"]|"")*+"|(?P=open).*?(?P=open))""",
        re.DOTALL,
    ),
    _sql_literal,
    _within_sql,
)
_PYTHON = _Language(
    re.compile(
        r"""\#[^\n]*|(?P<open>(?:\b[rRfFuUbB]{1,2})?(?P<quote>'{3}|"{3}|'|"))(?:\\.|[^\\])*?(?P=quote)""", re.DOTALL
    ),
    _python_literal,
    _within_python,
)
_SHELL = _Language(
    re.compile(r"""\\.|(?=(?P<open>['"]))(?:'[^']*'|"(?:[^"\\]|\\.)*+")""", re.DOTALL),
    lambda value: shlex.quote(as_text(value)),
    _within_shell,
)
_LANGUAGES = {"sql": _SQL, "code": _PYTHON, "command": _SHELL, "cmd": _SHELL, "check": _SHELL}


def _language_of(key: str, template: str) -> _Language | None:
    # Servers call SQL `query`, as they do a web search, and a workbook has SQL under its sheets' names.
    is_sql = _STARTS_AS_SQL.match(template) and re.search(r"\b(from|where|set|into)\s", template, re.IGNORECASE)
    if is_sql and key not in (*_LANGUAGES, "goal", "content", "text", "body", "markdown", "prompt", "context"):
        return _SQL
    return _LANGUAGES.get(key)
