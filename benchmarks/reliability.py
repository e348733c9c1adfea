"""What survives chaos, and what verification buys."""

import json
import random
import re
from collections import Counter

from roma_engine import FunctionModel, solve
from tests.chaos import seeds
from tests.provider import plan

TRIALS = 400
LEAF_ERRORS, CAUGHT = 0.05, 0.9


async def chaos():
    """500 seeds of kills, sleeps, outages, full disks, racing decisions, steering and reruns."""
    counts, _ = await seeds.play(range(500))
    return counts


async def verification():
    """A simulation of 20-leaf runs, in which 5% of leaves err and the verifier catches 90% of errors."""
    figures = {}
    for setting in ("off", "root", "all"):
        rng, tally = random.Random(1), Counter()
        for _ in range(TRIALS):
            result = await solve("root", FunctionModel(_fallible(rng, tally)), verify=setting)
            tally["right"] += "WRONG" not in result.text
            tally["silently wrong"] += "WRONG" in result.text and result.status == "completed"
        figures |= {
            f"{setting}: {name}, a run": tally[name] / TRIALS
            for name in ("right", "silently wrong", "calls", "prompt characters")
        }
    return figures


def _fallible(rng, tally):
    async def reply(request):
        text = request.messages[1].content
        tally.update({"calls": 1, "prompt characters": sum(len(message.content) for message in request.messages)})
        if request.role == "atomizer":
            return '{"atomic": false}'
        if request.role == "executor":
            return f"{'WRONG' if rng.random() < LEAF_ERRORS else 'right'} {request.task.split()[0]} ".ljust(200, ".")
        if request.role == "aggregator":
            return " ".join(re.findall(r"(?:WRONG|right) s\d+", text.partition("<last_attempt>")[0]))
        if request.role == "verifier":
            errors = re.findall(r"WRONG (s\d+)", text.partition("<answer>")[2].partition("</answer>")[0])
            caught = [name for name in errors if rng.random() < CAUGHT]
            return json.dumps({"ok": not caught, "feedback": " ".join(caught)})
        if request.task != "root":
            return '{"atomic": true}'
        named = re.findall(r"s\d+", text.partition("<objection>")[2])
        redone = [{"id": name, "goal": f"{name} again, as subtask {rng.random()}"} for name in named]
        return json.dumps(plan(*redone or (f"s{number}" for number in range(20))))

    return reply
