"""Which brackets are marks, and which citations are faults."""

import json

import pytest

from roma_engine import Result, Source, ToolResult
from roma_engine.citations.bibliography import Bibliography
from roma_engine.citations.evidence import Evidence
from roma_engine.citations.marks import renumber, settle

SOURCES = [Source(uri="https://a.example", title="The Alpha Report"), Source(uri="https://b.example")]
HITS = [
    {"url": "https://a.example", "text": "Alpha ran safely for decades."},
    {"url": "https://b.example", "text": "Beta was shut after a fire."},
]
SEARCH = ToolResult(text=f"Answer: it opened in 1961.\n{json.dumps(HITS)}", data=HITS, sources=SOURCES)


def shifted(text):
    return renumber(settle(text, 3), lambda number: number + 2 if number <= 3 else None)


def faults(text, output=SEARCH):
    evidence = Evidence('Did it "melt in the sun"?')
    evidence.add(output)
    return evidence.faults(Result(text=text, sources=SOURCES))


@pytest.mark.parametrize(
    "text",
    [
        "[0] [0, 1] [1, n] [1, 1] [1, 9] ages [18-65] [3-1] [1,000] [007] [2020] [1](link) [[1, 2], [2, 3]]",
        "x[0] x[2] sys.argv[1] my_list[1] items[7] grid[1][0] m[1][2] split()[1] a[i][1] row[1] = 5, v = [1, 2]",
        "$a \\in [1,2]$ and\n$$\n[1]\n$$ and \\( [2] \\) and \\[ [3] \\]",
        "`a [1]`\n```\nb [2]\n```\n~~~\nc [2]\n~~~\nCode:\n\n    import d\n    d([2])\n\n\tfor e in [9]:",
        "So $$ a \\in [1, 2] $$ holds[^1].\n\n[^1]: A note of the text's own.",
    ],
)
def test_what_is_no_mark_stays_as_written(text):
    assert shifted(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a [1], [1, 2] [1–3] [7] [1][9]", "a [3], [3][4] [3][4][5] [?] [3][?]"),
        ("word[1][2] Bob's[1] 1961[2] end.[3] 成立[1]", "word [3][4] Bob's[3] 1961[4] end.[5] 成立[3]"),
        ("a [3, 1] b [1; 2] c [1, 2, 9]", "a [5][3] b [3][4] c [3][4][?]"),
        ("a[^1] b【2】 c [Source 1] d \\[2\\] e【1†source】", "a [3] b [4] c [3] d [4] e [3]"),
        ("a [1, p. 4] b [Sources 1 and 3] c [Source 2, Source 9]", "a [3] (p. 4) b [3][5] c [4][?]"),
        ("From $$ [1] to $$$ [2], or ($) [1] to ($$) [2]", "From $$ [3] to $$$ [4], or ($) [3] to ($$) [4]"),
        ("**Alpha**\n\n    It opened in 1961 [1].", "**Alpha**\n\n    It opened in 1961 [3]."),
        ("$5 [1] or $6 [2], $BTC [1] and $ETH", "$5 [3] or $6 [4], $BTC [3] and $ETH"),
        ("1. a\n    - b [1]\n\n    c [2]\n\nd\n    e [3]", "1. a\n    - b [3]\n\n    c [4]\n\nd\n    e [5]"),
    ],
)
def test_marks_are_renumbered(text, expected):
    assert shifted(text) == expected


def test_a_model_may_repeat_what_was_no_mark_in_its_input():
    bibliography = Bibliography(citing=True)
    bibliography.key(SOURCES)
    text = bibliography.adopt(Result(text="items[2] is [1, 2] [1]", sources=SOURCES[1:]), with_key=False)
    assert bibliography.result(f"So {text}").text == "So items[2] is [1, 2] [1]"


@pytest.mark.parametrize(
    "form",
    [
        'It "{}" [1].',
        'It "{}" [1], unlike Beta [2].',
        'According to [1], it "{}". Beta did not [2].',
        'It "{} [1]".',
        '"{}," said Dr. Roe [1].',
        "Roe says [1]:\n> {}\n>\n> Roe, Annual Report",
        "The report says [1]:\n\n> {}\n\nBeta differs [2].",
        "> {}.\n>\n> — Roe, in a letter [1]",
        '> "{}", wrote Roe [1]',
        "« {} » [1]",
        "„{}“ [1]",
        "It’s said it ‘{}’ [1]",
    ],
)
def test_a_quotation_must_be_in_the_hit_that_it_cites(form):
    quoted = ("ran safely for decades", "opened in 1961", "was shut after a fire", "blew up at night")
    assert [len(faults(form.format(words))) for words in quoted] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "text",
    [
        'The 12" pipe and the 14" pipe are old [1].',
        'By [1], it "ran safely for decades", while Beta burned [2].',
        'Call it "the old grey lady". It is safe [1].',
        'It did not "melt in the sun" [1], says "The Alpha Report" [1].',
        "> **Note:** these figures are old [1].",
        "> Alpha has had a quiet life [1].",
        "> Alpha ran safely for decades\n>\n> Roe, Annual Report [1]",
        'A search for "alpha closing date" found little [1]. It never says "loss of coolant" [1].',
        'It "ran safely for decades" ("lief lange Zeit sicher") [1]. It "lief lange gut" (my translation) [1].',
        "它是“一带一路”的项目 [1]。",
        "[A](https://a.example)[1] (https://a.example)—a |https://a.example|x https://a.example。见https://a.example的",
        "Run `curl http://localhost:8000` [1]:\n```\ncurl http://localhost:9000\n```",
        "The ‘90s were the owners’ best years [1].",
        'Run `print("one two three [?]")` [1].',
        "“Alpha  *ran* … for [many] decades” [1]",
    ],
)
def test_honest_text_has_no_fault(text):
    assert faults(text) == []


@pytest.mark.parametrize(
    ("page", "honest", "altered"),
    [
        ("It opened in 1961<sup>[4]</sup> and ran.", "opened in 1961 and ran", "opened in 1962 and ran"),
        ("It opened in 1961[4] and² ran.", "opened in 1961 and ran", "opened in 1961 and fell"),
        ("It has 10<sup>6</sup> R&amp;D staff.", "has 10⁶ R&D staff", "has 10⁷ R&D staff"),
        ("It rose by 1.5 percent in May.", "by 1,5 percent", "by 15 percent"),
        ("It rose by 1.5 percent in May.", "1.5 percent in May", "5 percent in May"),
        ("It was -3% last year.", "was −3% last year", "3% last year"),
        ("In 1961-62 it made 1,200 units.", "1961–62 it made 1200 units", "it made 1.200 units"),
        (
            "反应堆在夜间安全运行，没有造成损失。",
            "反应堆在夜间安全运行,没有造成损失",
            "反应堆在夜间发生了剧烈爆炸",
        ),
    ],
)
def test_a_quotation_may_differ_in_form_but_not_in_words_or_numbers(page, honest, altered):
    output = ToolResult(text=page, sources=SOURCES[:1])
    assert [len(faults(f"“{words}” [1]", output)) for words in (honest, altered)] == [0, 1]


def test_an_address_may_be_encoded_or_not():
    output = ToolResult(text="https://a.example/K%C3%B6ln_(Stadt) https://a.example/Zürich")
    assert faults("[a](https://a.example/Köln_%28Stadt%29) https://a.example/Z%C3%BCrich", output) == []
    assert len(faults("https://a.example/Kärnten https://a.example/Köln_(Fluss)", output)) == 2


def test_json_escapes_hide_neither_words_nor_addresses():
    text = json.dumps("die Straße 😀 sei\r\nschön") + r' "https:\/\/a.example\/page?a=1\u0026b=2"'
    output = ToolResult(text=text, sources=SOURCES[:1])
    assert faults('"die Straße sei schön" [1] https://a.example/page?a=1&b=2', output) == []
    assert faults("https://a.example/pa", output) == ["No tool returned the address https://a.example/pa"]


def test_rows_that_became_a_table_can_be_quoted():
    claim = '"was shut after a fire" [2]'
    assert faults(claim, ToolResult(text="Saved as a table.", data=HITS, sources=SOURCES)) == []
    evidence = Evidence()
    evidence.add(ToolResult(text="Saved as a table.", sources=SOURCES), ["t.parquet"])
    evidence.add(ToolResult(text=HITS[1]["text"], sources=[Source(uri="workspace:t.parquet")]))
    assert evidence.faults(Result(text=claim, sources=SOURCES)) == []
