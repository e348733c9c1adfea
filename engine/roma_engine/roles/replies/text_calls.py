"""Tool calls in a reply's text: in the JSON that we ask for, or in the markup that the model was trained on.

A call is made only where the text clearly is one. What looks like a call and cannot be read is sent back, and markup
that an answer quotes or discusses is left alone.
"""

import re
from itertools import islice
from typing import Any

from roma_engine.models.protocol import Call
from roma_engine.roles.replies.dialects import OPENING_MARK, Schemas, calls_from, has_words
from roma_engine.roles.replies.quoting import Quoting, line_after, line_before
from roma_engine.text.json_replies import Unusable, bracketed, first_object, values

AMBIGUOUS = "To call a tool, reply with only its JSON. To answer, leave that JSON out, or describe it in words."
MALFORMED = 'No tool was called. A call is complete JSON with just these two keys: {"tool": "...", "arguments": {...}}'
DOUBTFUL = (
    'No tool was called. To call one, reply with only {"tool": "...", "arguments": {...}}. '
    "If that was your answer, send it again."
)
MOST_MARKS = 50  # Bounds the work on a reply that is nothing but marks.
LONGEST_HEAD = 200  # Characters from a mark to the tool's name, or from the name to its first argument.

# An object that names a tool and starts the reply, or starts a line of it and has the key "tool".
_NEAR_MISS = re.compile(
    r'(?:\A(?:```\w*\s)?[\s\[]*+\{[^{}]{0,2000}?"(?:tool|name)"|^\{\s*"tool")\s*:\s*"[\w.-]{1,64}__', re.MULTILINE
)
_TOOL_NAME = re.compile(r"(?<![\w-])[A-Za-z0-9][\w-]{0,62}__[\w-]{1,62}")
_SENTENCE = re.compile(r"(?:[^\W\d_]+[,.:']? ){3}|[\u3040-\u9fff]{4}")  # Three words, or CJK text.
_TAG = re.compile(r"<[\w|/]|\[[A-Z_]{3}|[⟦«【]")
_LIST_OR_TABLE = re.compile(r"\s*(?:[-*+•] |\d+[.)] |\|)")


class Doubtful(Unusable):
    """The text may be a call, or an answer that ends with an example of one. The model is asked which."""


def read_calls(text: str, schemas: Schemas, *, wants_data: bool) -> list[Call]:
    """The calls that a reply makes. Raises Unusable if it tries to make one that cannot be read."""
    calls = _marked_calls(text, schemas) or _json_calls(text, wants_data=wants_data) or _bare_calls(text, schemas)
    if calls:
        return [call for index, call in enumerate(calls) if call not in calls[:index]]
    if not wants_data and _NEAR_MISS.search(text):
        raise Unusable(MALFORMED)
    _refuse_unknown_markup(text, schemas, wants_data=wants_data)
    return []


def tool_names(text: str) -> list[str]:
    """The words that have the shape of a tool's name."""
    return _TOOL_NAME.findall(text)


# A dialect with an opening mark


def _marked_calls(text: str, schemas: Schemas) -> list[Call]:
    marks = list(islice(OPENING_MARK.finditer(text), MOST_MARKS))
    if not marks:
        return []
    quoting = Quoting.of(text)
    for mark in marks:
        start = mark.start()
        if quoting.is_inline(start) or quoting.is_in_json(start):
            continue
        fence = quoting.fence_around(start)
        is_own_fence = fence is not None and mark[0].startswith("`") and not text[fence.start : start].strip()
        if fence is not None and not is_own_fence:
            calls = _fenced_calls(text, start, fence, schemas)
        else:
            calls = _calls_at_mark(text, mark, schemas)
        if calls:
            return calls
    return []


def _fenced_calls(text: str, start: int, fence: range, schemas: Schemas) -> list[Call]:
    """A fence that is the whole reply holds a call. Beside prose, it holds an example."""
    calls, _ = calls_from(text, start, schemas)
    if not any(call.name in schemas for call in calls) or text[fence.stop :].strip():
        return []
    if has_words(text[:start]):
        raise Doubtful(DOUBTFUL)
    return calls


def _calls_at_mark(text: str, mark: re.Match[str], schemas: Schemas) -> list[Call]:
    start = mark.start()
    calls, end = calls_from(text, start, schemas)
    follows_words = has_words(line_before(text, start))
    if not calls:
        _refuse_broken_call(text, mark, follows_words=follows_words)
        return []
    if follows_words and has_words(line_after(text, end)):
        return []
    if any("__" in call.name for call in calls) or not has_words(text[:start]):
        return calls
    if has_words(text[end:]):
        return []
    raise Doubtful(DOUBTFUL)  # It names what cannot be one of our tools.


def _refuse_broken_call(text: str, mark: re.Match[str], *, follows_words: bool) -> None:
    """A mark with no readable call behind it is a broken call, unless a sentence is about that mark."""
    rest = line_after(text, mark.end())
    if re.match(r"[.,;:)]| [^\W_]+[ ,.]", rest):
        return
    names_tool = bool(tool_names(text[mark.start() : mark.end() + LONGEST_HEAD]))
    if mark.start() == 0 or (names_tool and not follows_words):
        raise Unusable(MALFORMED)
    if names_tool or not follows_words:
        raise Doubtful(DOUBTFUL)


# A call with no mark before it


def _bare_calls(text: str, schemas: Schemas) -> list[Call]:
    """JSON or Python that is the whole reply, and calls only tools on offer."""
    if not any(name in schemas for name in tool_names(text[:LONGEST_HEAD])):
        return []
    body = re.sub(r"\A```\w*", "", text)
    if not re.match(r"\s*(?:[\[{]|[\w.]+\()", body):
        return []
    calls, end = calls_from(body, 0, schemas)
    if has_words(body[end:]) or not all(call.name in schemas for call in calls):
        return []
    return calls


def _refuse_unknown_markup(text: str, schemas: Schemas, *, wants_data: bool) -> None:
    """Send back markup of any other kind that names a tool on offer."""
    mentions = [match for match in _TOOL_NAME.finditer(text) if match[0] in schemas]
    if not mentions:
        return
    quoting = Quoting.of(text)
    for mention in mentions[:MOST_MARKS]:
        start = mention.start()
        fence = quoting.fence_around(start)
        is_example = fence is not None and text[fence.stop :].strip()
        is_data = quoting.is_in_json(start) and (wants_data or not _is_name_field(text, mention))
        if is_example or is_data or quoting.is_inline(start) or not _is_written_as_call(text, mention, schemas):
            continue
        lead = line_before(text, start)
        if _SENTENCE.search(text[:start]) and (fence is not None or not _TAG.search(lead)):
            raise Doubtful(DOUBTFUL)
        raise Unusable(MALFORMED)


def _is_name_field(text: str, mention: re.Match[str]) -> bool:
    """Whether the name is a whole JSON string, and not a word within one."""
    return text[: mention.start()].endswith(('"', '"functions.')) and text.startswith('"', mention.end())


def _is_written_as_call(text: str, mention: re.Match[str], schemas: Schemas) -> bool:
    lead = line_before(text, mention.start())
    rest_of_line = line_after(text, mention.end())
    if _LIST_OR_TABLE.match(lead) or lead.endswith('<tool_output of="'):
        return False
    after_last_bracket = re.split(r"[)\]}>⟧»】]", rest_of_line)
    if len(after_last_bracket) > 1 and has_words(after_last_bracket[-1]):
        return False  # The sentence goes on, as in "tool(x=1) gave 2".

    following = text[mention.end() : mention.end() + LONGEST_HEAD]
    parameters = "|".join(map(re.escape, schemas[mention[0]].get("properties", ())))
    opening = r"\{|\A\((?:\)|[\"'\d])"
    if parameters:
        opening += rf"""|(?<![\w-])(?:{parameters})["']?\s*[:=>]"""
    arguments = re.search(opening, following)
    if arguments and not _SENTENCE.search(following[: arguments.start()]):
        return True
    is_in_tag = re.search(r"(?:<[^<>]{0,40}|<\w*(?:tool|call|function|action)\w*>\s*)\Z", lead[-60:], re.IGNORECASE)
    return is_in_tag is not None and ">" in rest_of_line


# The JSON that prompts ask for


def _json_calls(text: str, *, wants_data: bool) -> list[Call]:
    calls: list[Call] = []
    spans = bracketed(text) if '"tool"' in text else ()
    for span in spans:
        found = _calls_in(span, is_whole_reply=span == text and not wants_data)
        if found and _is_in_mid_sentence(span, text):
            raise Unusable(AMBIGUOUS)  # It may be quoting what a page told it to do.
        calls += found
    return calls


def _calls_in(span: str, *, is_whole_reply: bool) -> list[Call]:
    """The calls, if the span is one call or a list of nothing but calls."""
    value = next(values(span), None)
    entries = value if isinstance(value, list) else [value]
    if not all(map(_is_call, entries)):
        return []
    calls = [_as_call(entry) for entry in entries]
    if all("__" in call.name for call in calls):
        return calls
    # A name that cannot be a tool's is a slip if the reply is nothing else, and otherwise just JSON in an answer.
    is_slip = is_whole_reply and isinstance(value, dict) and "arguments" in value
    return calls if is_slip else []


def _is_in_mid_sentence(span: str, text: str) -> bool:
    before, _, after = text.partition(span)
    starts_line = not before.rpartition("\n")[2].strip()
    ends_line = not after.partition("\n")[0].strip(" ,`\r")
    ends_reply = not after.strip(" .`\r\n")
    precedes_another = after.lstrip(" ,").startswith("{")
    return not ((starts_line and ends_line) or ends_reply or precedes_another)


def _is_call(entry: Any) -> bool:
    return isinstance(entry, dict) and isinstance(entry.get("tool"), str) and entry.keys() <= {"tool", "arguments"}


def _as_call(entry: Any) -> Call:
    arguments = entry.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = first_object(arguments)
    return Call(name=entry["tool"], arguments=arguments if isinstance(arguments, dict) else str(arguments))
