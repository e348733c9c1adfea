"""Which changed files a failed check's output points to."""

import pytest

from roma_engine.loop.repository import blame
from roma_engine.values.patches import CheckOutcome

CHANGED = ["src/pkg/parser.py", "src/pkg/lexer.py", "web/app.ts", "my docs/a b.md"]
PASSED = CheckOutcome(passed=True, ending="exited with status 0", output="src/pkg/lexer.py:3: DeprecationWarning\n")
TRACEBACK = """\
Traceback (most recent call last):
  File "src/pkg/parser.py", line 3, in parse
  File "src/pkg/lexer.py", line 8, in scan
KeyError: 1

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "src/pkg/parser.py", line 5, in parse
ValueError
"""


def failed(output):
    return CheckOutcome(passed=False, ending="exited with status 1", output=output)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("src/pkg/lexer.py:4: DeprecationWarning\nsrc/pkg/parser.py:9: NameError", {"src/pkg/parser.py"}),
        ('  File "./src/pkg/lexer.py", line 3\nSyntaxError', {"src/pkg/lexer.py"}),
        ("app.ts(3,1): error TS2304", {"web/app.ts"}),
        ("FAILED tests/test_parser.py::test_one - assert 1 == 2", {"src/pkg/parser.py"}),
        ("ok src/pkg/lexer.py\nwrong: my docs/a b.md", {"my docs/a b.md"}),
        (TRACEBACK, {"src/pkg/lexer.py"}),
        ("___ test ___\nsrc/pkg/parser.py:3: in parse\nsrc/pkg/lexer.py:8: ValueError", {"src/pkg/lexer.py"}),
        ("TypeError: x\n    at f (web/app.ts:1:2)\n    at g (src/pkg/lexer.py:1:2)", {"web/app.ts"}),
        ("Segmentation fault", set()),
    ],
)
def test_the_files_at_fault(output, expected):
    assert blame.files_at_fault(PASSED, failed(output), CHANGED) == expected


@pytest.mark.parametrize(
    ("after", "is_old"),
    [
        ("FAILED t.py::test_1\nerror in web/app.ts\n== 2 failed in 9.10s ==", True),
        ("FAILED t.py::test_1\n== 1 failed in 0.1s ==", True),
        ("FAILED t.py::test_2\nerror in web/app.ts\n== 2 failed in 0.2s ==", False),
        ("error in web/app.ts\n== 1 failed in 0.1s ==", False),
    ],
)
def test_old_failures_are_told_from_new_ones_and_from_unfinished_work(after, is_old):
    before = failed("FAILED t.py::test_1\nerror in web/app.ts\n==== 2 failed in 0.2s ====")
    assert blame.is_as_before(before, failed(after.replace("==", "=====")), CHANGED) is is_old


def test_a_later_repair_also_goes_to_the_callers():
    found = blame.files_at_fault(PASSED, failed(TRACEBACK), CHANGED, with_callers=True)
    assert found == {"src/pkg/lexer.py", "src/pkg/parser.py"}


def test_a_test_that_still_fails_but_with_other_values_is_the_jobs_own():
    before = failed("FAILED test_parser.py::test_sum - assert -1 == 3, see /tmp/run-1/log")
    assert blame.is_as_before(before, failed(before.output.replace("run-1", "run-2")), CHANGED)
    assert not blame.is_as_before(before, failed(before.output.replace("-1 ==", "-2 ==")), CHANGED)
