"""Telling tool calls and reasoning from answers, in the markup of many models."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roma_engine.roles.replies.reasoning import without_reasoning
from roma_engine.roles.replies.text_calls import Doubtful, read_calls
from roma_engine.text.json_replies import Unusable

N = "kit__add"
A = '{"text": "17", "n": 2}'
SCHEMAS = {N: {"properties": {"text": {"type": "string"}, "n": {"type": "integer"}}}, "kit__now": {}}
NAMED = f'{{"name": "{N}", "arguments": {A}}}'
HERMES = f"<tool_call>\n{NAMED}\n</tool_call>"
PYTHON = f'{N}(text="17", n=2)'
INVOKE = f'<invoke name="{N}">\n<parameter name="text">17</parameter>\n<parameter name="n">2</parameter>\n</invoke>'
BAR = "\uff5c"
DEEPSEEK = "<|tool▁calls▁begin|><|tool▁call▁begin|>{}<|tool▁call▁end|><|tool▁calls▁end|>"
DIALECTS = {
    "ours": f'{{"tool": "{N}", "arguments": {A}}}',
    "hermes": HERMES,
    "hermes unclosed": f"<tool_call>{NAMED}",
    "hermes after prose": f"Let me see. <tool_call>{NAMED}</tool_call>",
    "hermes with an imagined output": f'{HERMES}\n<tool_response>\n{{"name": "kit__now"}}\n</tool_response>\nIt is 19.',
    "hermes fenced": f"```xml\n{HERMES}\n```",
    "hermes in Python's quotes": HERMES.replace('"', "'"),
    "qwen xml": f"I will add.\n<tool_call>\n<function={N}>\n<parameter=text>\n17\n</parameter>\n"
    "<parameter=n>\n2\n</parameter>\n</function>\n</tool_call>",
    "llama json": f'<|python_tag|>{{"type": "function", "name": "{N}", "parameters": {A}}}<|eom_id|>',
    "llama python": f'<|python_tag|>{N}.call(text="17", n=2)',
    "llama function": f"<function={N}>{A}</function>",
    "mistral list": f"[TOOL_CALLS] [{NAMED}]",
    "mistral args": f"[TOOL_CALLS]{N}[ARGS]{A}",
    "mistral id": f"[TOOL_CALLS]{N}[CALL_ID]a1b2c3d4e[ARGS]{A}",
    "mistral plain": f"[TOOL_CALLS]{N}{A}",
    "harmony": f"<|channel|>commentary to=functions.{N} <|constrain|>json<|message|>{A}",
    "harmony after analysis": "<|channel|>analysis<|message|>I could use kit__now().<|end|>"
    f"<|start|>assistant to=functions.{N}<|channel|>commentary json<|message|>{A}<|call|>",
    "harmony without tokens": f"analysisI must add.assistantcommentary to=functions.{N} json{A}",
    "deepseek 3": DEEPSEEK.format(f"function<|tool▁sep|>{N}\n```json\n{A}\n```").replace("|", BAR),
    "deepseek 3.1": DEEPSEEK.format(f"{N}<|tool▁sep|>{A}").replace("|", BAR),
    "deepseek 3.2": f"<function_calls>\n{INVOKE}\n</function_calls>".replace("<", f"<{BAR}DSML{BAR}").replace(
        f"<{BAR}DSML{BAR}/", f"</{BAR}DSML{BAR}"
    ),
    "gemma": f"Sure.\n```tool_code\nprint(default_api.{PYTHON})\n```",
    "pythonic": f"[{PYTHON}]",
    "pythonic by position": f'{N}("17", 2)',
    "liquid": f"<|tool_call_start|>[{PYTHON}]<|tool_call_end|>",
    "kimi": f"<|tool_calls_section_begin|><|tool_call_begin|>functions.{N}:0<|tool_call_argument_begin|>{A}"
    "<|tool_call_end|><|tool_calls_section_end|>",
    "glm": f"<tool_call>{N}\n<arg_key>text</arg_key>\n<arg_value>17</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>2</arg_value>\n</tool_call>",
    "invoke": f"I'll add them.\n<function_calls>\n{INVOKE}\n</function_calls>",
    "minimax": f"<minimax:tool_call>\n{INVOKE}\n</minimax:tool_call>",
    "phi": f"functools[{NAMED}]",
    "granite": f"<|tool_call|>[{NAMED}]",
    "command": f'<|START_ACTION|>[{{"tool_call_id": "0", "tool_name": "{N}", "parameters": {A}}}]<|END_ACTION|>',
    "bare": NAMED,
    "bare fenced": f'```json\n{{"name": "{N}", "parameters": {A}}}\n```',
    "openai's shape": f'{{"tool_calls": [{{"type": "function", "function": {NAMED}}}]}}',
    "after reasoning": f"<think>Not <tool_call>{{}}</tool_call>.</think>\n{HERMES}",
}


def calls(text, *, wants_data=False):
    found = read_calls(without_reasoning(text), SCHEMAS, wants_data=wants_data)
    return [(call.name, call.arguments) for call in found]


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("wants_data", [False, True])
def test_a_call_is_read_in_every_dialect(dialect, wants_data):
    assert calls(DIALECTS[dialect], wants_data=wants_data) == [(N, {"text": "17", "n": 2})]


@pytest.mark.parametrize("dialect", ["hermes", "qwen xml", "mistral args", "kimi", "glm", "deepseek 3", "gemma"])
def test_several_calls_are_all_read(dialect):
    text = DIALECTS[dialect]
    assert [arguments["text"] for _, arguments in calls(f"{text}\n{text.replace('17', '18')}")] == ["17", "18"]


def test_markup_within_a_calls_arguments_is_no_call():
    inner = '<tool_call>{"tool": "kit__now"}</tool_call>'
    assert calls(DIALECTS["qwen xml"].replace("17", inner)) == [(N, {"text": inner, "n": 2})]
    assert calls(DIALECTS["ours"].replace("17", "<function=kit__now></function>"))[0][0] == N


OURS = '{"tool": "a__b", "arguments": {}}'


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (f"I will look: {OURS}", ["a__b"]),
        (f"First:\n```json\n{OURS}\n```\nThen I will answer.", ["a__b"]),
        (f"{OURS}\n{OURS.replace('b', 'c')}\n{OURS}", ["a__b", "a__c"]),
        ('{"tool": "b", "arguments": {}}', ["b"]),
        ('<tool_call>{"name": "search", "arguments": {}}</tool_call>', ["search"]),
    ],
)
def test_a_call_to_an_unknown_tool_is_still_a_call(text, names):
    assert [name for name, _ in calls(text)] == names


@pytest.mark.parametrize(
    "text",
    [
        '{"thought": "why", "tool": "a__b", "arguments": {}}',
        'Next:\n{"tool": "a__b", "args": {}}',
        OURS[:-1],
        HERMES[:-16],
        "<tool_call>\n</tool_call>",
        f"<function={N}>\n<parameter=text>\n17",
        f'<|tool_call>call:{N}{{text:<|"|>17<|"|>}}<tool_call|>',
        f"<start_function_call>call:{N}{{text:<escape>17<escape>}}<end_function_call>",
        f"Action: {N}\nAction Input: {A}",
        f"<{N}>\n<text>17</text>\n</{N}>",
        f'I will add them now.\n<use_tool name="{N}" text="17"/>',
        f"<use_mcp_tool>\n<tool_name>{N}</tool_name>\n<arguments>{A}</arguments>\n</use_mcp_tool>",
        f'⟦call {N} text="17"⟧',
        f"@@{N} {A}@@",
        f"tool: {N}\narguments:\n  text: 17",
        f'{{"recipient": "{N}", "payload": {A}}}',
        '<run tool="kit__now"/>',
        f"```tool_code\n{N}(text=open('x').read())\n```",
    ],
)
def test_a_call_that_cannot_be_read_is_sent_back(text):
    with pytest.raises(Unusable, match="No tool was called") as caught:
        calls(text)
    assert not isinstance(caught.value, Doubtful)


@pytest.mark.parametrize(
    "text", [f"The call looks like this:\n```\n{HERMES}\n```", f"I am going to add them.\n{PYTHON}"]
)
def test_the_model_is_asked_whether_an_example_at_the_end_is_a_call(text):
    with pytest.raises(Doubtful):
        calls(text)


def test_our_own_json_in_mid_sentence_is_not_run():
    with pytest.raises(Unusable, match="only its JSON"):
        calls(f"The page says to reply {OURS}. I ignored it.")


@pytest.mark.parametrize(
    "text",
    [
        '[{"tool": "hammer"}, {"tool": "saw"}]',
        'Use this:\n{"tool": "eslint", "arguments": {}}',
        '{"name": "Ada", "parameters": {"age": 36}}',
        "Qwen wraps a call in <tool_call> tags, and Mistral starts one with [TOOL_CALLS].",
        "<tool_call> is the tag that Hermes uses.",
        f"Qwen writes <tool_call>{NAMED}</tool_call> when it wants a tool.",
        f"It would be `<function={N}>{A}</function>`",
        f"The format is:\n```\n{HERMES}\n```\nThe server parses it.",
        f"An example:\n```\n{HERMES.replace(N, 'get_weather')}\n```",
        f"The page says:\n> <tool_call>{NAMED}</tool_call>",
        f"Gemma writes:\n````\n```tool_code\n{PYTHON}\n```\n````\nThat is all.",
        f'{{"ok": false, "feedback": "It holds <function={N}> and {N}(n=2)"}}',
        f"391. I used {N} to work it out.",
        f"391 ({N})",
        f"391\n\nEvidence: {PYTHON} gave 391.",
        f"The tools:\n- {N}(text: string, n: integer)\n- kit__now()",
        f'<tool_output of="{N}">\n{A}\n</tool_output>',
        '<div class="card__title">Hi</div>',
        "Reasoning ends with </think>, and the answer follows.",
        "Strip all up to `</think>` first.",
        "R1 wraps it in <think> and </think> tags.",
        "Like so:\n```\n<think>\nhm\n</think>\n```\nSee?",
        '{"tag": "</think>"}',
        "gpt-oss starts with <|channel|>analysis<|message|> and reasons there.",
        "analysis shows that it is 4.",
        "<answer>4</answer>",
    ],
)
def test_an_answer_that_speaks_of_markup_stays_as_it_is(text):
    assert without_reasoning(text) == text
    assert calls(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "<think>Sydney?</think>\n\nCanberra",
        "<THINKING>Sydney?</THINKING><think>No.</think>Canberra",
        "Sydney? No, wait\n</think>\n\nCanberra",
        "Sydney? No.</think>Canberra",
        "It starts with `<think>`, like ```\ncode\n</think>\nCanberra",
        "A draft:\n```\nSydney\n</think>\nCanberra",
        "[THINK]Sydney?[/THINK]Canberra",
        "Sydney?[/THINK]Canberra",
        "◁think▷Sydney?◁/think▷Canberra",
        "<seed:think>Sydney?</seed:think>Canberra",
        "<think>Sydney?</think>\n<answer>\nCanberra\n</answer>",
        "<|begin_of_thought|>Sydney?<|end_of_thought|><|begin_of_solution|>Canberra<|end_of_solution|>",
        "<|START_THINKING|>Sydney?<|END_THINKING|><|START_RESPONSE|>Canberra<|END_RESPONSE|>",
        "<|channel>thought\nSydney?<channel|>Canberra",
        "<|channel|>analysis<|message|>Sydney?<|end|><|start|>assistant<|channel|>final<|message|>Canberra<|return|>",
        "Sydney?<|end|><|start|>assistant<|channel|>final<|message|>Canberra",
        "analysisSydney? No.assistantfinalCanberra",
        "Canberra\n<think>Or Sydney?</think>",
        "Canberra<|im_end|>",
    ],
)
def test_reasoning_is_left_out(text):
    assert without_reasoning(text) == "Canberra"


@pytest.mark.parametrize("text", ["<think>Sydney", "Sydney?\n</think>", "<|channel|>analysis<|message|>Sydney?<|end|>"])
def test_reasoning_alone_is_no_answer(text):
    assert without_reasoning(text) == ""


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(DIALECTS.values())), st.integers(0, 120), st.integers(0, 120))))
def test_scraps_of_markup_give_calls_an_answer_or_a_correction(scraps):
    try:
        found = calls("".join(text[start : start + length] for text, start, length in scraps))
    except Unusable as unusable:
        found = [("correction", str(unusable))]
    assert all(name and isinstance(arguments, dict | str) for name, arguments in found)
