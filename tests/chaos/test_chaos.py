import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, SIGSTOP and prlimit")
@pytest.mark.timeout(600)
async def test_a_few_seeds_break_no_promise():
    from tests.chaos import seeds

    counts, broken = await seeds.play(range(6))
    assert broken == []
    assert counts["kills"] and counts["payments"] and counts["chained runs"]
