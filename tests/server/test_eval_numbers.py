"""Exact match on numbers."""

import pytest

from roma_server.evaluation.scoring import exact_match


@pytest.mark.parametrize(
    "pair",
    ["-$5|$5", ".5|5", "-.5|.5", "12|1-2", "3,5|35", "0,125|125", "12:30|1230", "1e-5|1e5", "–4|4", "5'10|510"],
)
def test_punctuation_that_changes_a_number_counts(pair):
    answer, gold = pair.split("|")
    assert not exact_match(answer, [gold])


@pytest.mark.parametrize(
    "pair",
    ["1,000|1000", "$1,234,567.5|1234567.5", "1,00,000|100000", ".5|0.5", "-$5|$−5", "1990–95|1990 - 95", "1,2|1, 2"],
)
def test_spellings_of_one_number_match(pair):
    answer, gold = pair.split("|")
    assert exact_match(answer, [gold])
