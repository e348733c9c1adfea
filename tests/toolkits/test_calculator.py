import math

import pytest

from roma_engine import ToolError
from roma_toolkits.calculator import evaluate


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("0.1 + 0.2", "0.3"),
        ("1/3*3", "1"),
        ("2^100 + 1", str(2**100 + 1)),
        ("12345678901234567890.12 × 10", "123456789012345678901.2"),
        ("2/3", "0.6666666666666666666666666666667 (rounded)"),
        ("factorial(500)", str(math.factorial(500))),
        ("round(2.675, 2) + round(−0.5)", "1.68"),
        ("sqrt(2)", "1.4142135623731"),
        ("sqrt(10**60)", str(10**30)),
        ("mean([1, 2, 4.5]) + max(1, 2) + comb(52, 5) + gcd(12, 18)", "2598970.5"),
        ("sum([1.5, 2]) + stdev(1, 2, 3) + abs(-1)", "5.5"),
        ("log(e) + cos(pi)", "0"),
        ("round(1.0001 ** 10000, 6)", "2.718146"),
        ("9.11 < 9.9", "true"),
    ],
    ids=lambda value: value[:20],
)
async def test_results_are_exact_where_they_can_be(expression, text):
    assert (await evaluate(expression)).text == text


@pytest.mark.parametrize(
    "expression",
    [
        "9**9**9",
        "2**-10**9",
        "factorial(10**9)",
        "comb(10**9, 10**8)",
        "1e999999999",
        "10**3000 * 10**3000",
        "exp(1e5)",
    ],
)
async def test_runaway_numbers_are_refused(expression):
    with pytest.raises(ToolError, match="too large"):
        await evaluate(expression)


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        ("1/0", "divides by zero"),
        ("1,000 + 5", "thousands"),
        ("sqrt(-1)", "Cannot"),
        ("(-8) ** 0.5", "not a real number"),
        ("'a' * 10**9", "only real numbers"),
        ("[1] * 10**9", "a list"),
        ("pi.real", "Cannot"),
        ("open(1)", "sqrt"),
        ("", "Cannot"),
        pytest.param("-" * 5000 + "1", "nested", id="deep"),
    ],
)
async def test_mistakes_are_explained(expression, reason):
    with pytest.raises(ToolError, match=reason):
        await evaluate(expression)
