"""Reasoning that a server has left in a reply's text, in the markup of the model that wrote it."""

import re
from itertools import islice

from roma_engine.roles.replies.quoting import Quoting, line_after, line_before

_TAGS = ("think", "thinking", "reasoning", "thought", "seed:think", "mm:think", "longcat_think")
# Each mark that opens reasoning, and the one that closes it.
_MARKS = {
    **{f"<{tag}>": f"</{tag}>" for tag in _TAGS},
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
    "<|think|>": "<|end|>",
}
# These are also ordinary element names, so they mark reasoning only at the start of a reply.
_ONLY_AT_START = ("<reasoning>", "<thought>", "<|think|>")
_OPENERS = {closer: opener for opener, closer in _MARKS.items() if opener not in _ONLY_AT_START}
_CLOSER = re.compile("|".join(map(re.escape, _OPENERS)))
MOST_MARKS = 50  # Bounds the work on a reply that is nothing but marks.

# What some models put around the answer that follows their reasoning.
_ANSWER_MARKS = {
    "<answer>": "</answer>",
    "<response>": "</response>",
    "<|begin_of_solution|>": "<|end_of_solution|>",
    "<|START_RESPONSE|>": "<|END_RESPONSE|>",
}
_END_OF_TURN = re.compile(r"(?<=\S)(?:<\|(?:im_end|eot_id|eom_id|end|return|endoftext)\|>|<end_of_turn>)\Z")

# gpt-oss writes a header, then a message, for each channel. Some servers drop the special tokens between them.
_CHANNEL = re.compile(r"<\|channel\|>\s*(?:analysis|commentary|final)")
_END_OF_MESSAGE = re.compile(r"<\|(?:end|return|call)\|>|(?=<\|start\|>)")
_BARE_CHANNELS = re.compile(r"\Aanalysis.*?assistant(?:final|(?=(?:commentary|analysis) to=))", re.DOTALL)


def without_reasoning(text: str) -> str:
    text = text.strip()
    rest = _without_channels(text)
    for _ in range(MOST_MARKS):
        shorter = _without_first_block(rest).strip()
        if shorter == rest:
            break
        rest = shorter
    had_reasoning = rest != text
    rest = _END_OF_TURN.sub("", rest)
    for opener, closer in _ANSWER_MARKS.items():
        is_special_token = opener.startswith("<|")
        if rest.startswith(opener) and rest.endswith(closer) and (had_reasoning or is_special_token):
            return rest.removeprefix(opener).removesuffix(closer).strip()
    return rest


def _without_first_block(text: str) -> str:
    for opener, closer in _MARKS.items():
        if text[: len(opener)].lower() == opener.lower():
            closed = re.search(re.escape(closer), text, re.IGNORECASE)
            return text[closed.end() :] if closed else ""

    closers = list(islice(_CLOSER.finditer(text), MOST_MARKS))
    if not closers:
        return text
    quoting = Quoting.of(text)
    for closed in closers:
        if quoting.covers(closed.start()) and not _is_in_unclosed_fence(text, closed.start(), quoting):
            continue
        opened = text.rfind(_OPENERS[closed[0]], 0, closed.start())
        if opened < 0 or quoting.covers(opened):
            # The chat template wrote the opening mark, so the reply starts inside the reasoning.
            if not _is_named_in_a_sentence(text, closed):
                return text[closed.end() :]
        elif not line_before(text, opened).strip():
            return text[:opened] + text[closed.end() :].lstrip()
    return text


def _is_in_unclosed_fence(text: str, position: int, quoting: Quoting) -> bool:
    """Reasoning often breaks off in the middle of a draft."""
    fence = quoting.fence_around(position)
    return fence is not None and fence.stop == len(text) and not text.endswith(("```", "~~~"))


def _is_named_in_a_sentence(text: str, mark: re.Match[str]) -> bool:
    before = line_before(text, mark.start())
    after = line_after(text, mark.end())
    if before.endswith(('"', "'", "“", "(", "*")) and after.startswith(('"', "'", "”", ")", "*")):
        return True
    follows_a_word = re.search(r"[\w,:] \Z", before[-2:]) is not None
    ends_line_but_not_reply = not after.strip() and mark.end() < len(text)
    starts_sentence = not before.strip() and re.match(r" [a-z]+ ", after) is not None
    return starts_sentence or (follows_a_word and not ends_line_but_not_reply)


def _without_channels(text: str) -> str:
    """The final channel of a gpt-oss reply; or else its tool calls, with their headers."""
    channel = _CHANNEL.search(text)
    if channel is None:
        return _BARE_CHANNELS.sub("", text).strip()
    is_in_a_sentence = re.search(r"[\w,:] \Z", line_before(text, channel.start())[-2:])
    if is_in_a_sentence or Quoting.of(text).covers(channel.start()):
        return text

    finals = []
    calls = []
    for message in _END_OF_MESSAGE.split(text):
        for part in re.split(r"(?=<\|channel\|>final)", message):
            header, _, body = part.partition("<|message|>")
            if "<|channel|>" not in header:
                continue
            if " to=" in header:
                calls.append(part)
            elif "<|channel|>final" in header:
                finals.append(body)
    # What follows a call was written without its output.
    return "\n".join(calls or finals[-1:]).strip()
