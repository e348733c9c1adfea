"""How many calls the atomizer's decisions cost, on questions that are chains of look-ups.

    python -m benchmarks.splitting QUESTIONS [--model PROVIDER/NAME [--api-base URL] [--prompt FILE]] [--limit N]

QUESTIONS is JSON Lines in MuSiQue's form: a `question`, and `steps` that each have a `question` and an `answer`.
Only the atomizer is a real model. Scripts play the other roles without a fault: the planner makes a subtask of each
step, and an executor makes one look-up a step. So this measures calls, and says nothing about the answers.
"""

import argparse
import itertools
import json
import shutil
from pathlib import Path

import anyio
import tomlkit

from benchmarks.rig import fresh_home
from roma_engine import Tool, Toolkit
from tests.harness import inside
from tests.provider import calling, plan, provider

LARGE_JOBS = (
    "Read each of the 400 contracts in this folder, and give its vendor, amount and renewal date.",
    "Write a handbook of twelve chapters on beekeeping, each of about 3,000 words.",
    "Research the tax law, the labour market and the office rents of Poland, Chile and Vietnam, and compare them.",
)
"""These should be split. Without them, an atomizer that never splits would look perfect."""


async def look_up(query: str) -> str:
    """Find a passage."""
    return f"A passage about {query}."


def playing(steps, atomic):
    """Every role. `steps` has the look-ups of each question, and `atomic` is a scripted atomizer's reply."""

    def script(call):
        if call.role == "atomizer":
            return {"atomic": atomic}
        if call.role == "planner":
            goals = steps.get(call.task, ["One part", "Another"])
            chain = [{"id": str(number), "goal": goal, "kind": "search"} for number, goal in enumerate(goals)]
            for before, after in itertools.pairwise(chain):
                after["depends_on"] = [before["id"]]
            return plan(*chain)
        left = steps.get(call.task, [call.task])[len(call.tool_outputs) :]
        return calling(("corpus__look_up", {"query": left[0]})) if call.role == "executor" and left else None

    return script


async def solve_all(goals, steps, *, atomic=True, options=None):
    """The calls in all, and how many goals were split. With `options`, their model is the atomizer."""
    with provider(playing(steps, atomic)) as server, fresh_home() as home:
        settings = tomlkit.parse(f"toolkits = []\n{server.settings()}")
        (home / "prompts").mkdir()
        settings["profiles"] = {"measured": {"prompts": "prompts"}}
        if options:
            settings["models"]["atomizer"] = _atomizer(options)
            if options.prompt:
                shutil.copy(options.prompt, home / "prompts" / "atomizer.md")
            for name in ("api_base", "api_key"):  # They are the scripted provider's alone.
                value = settings["models"]["default"].pop(name)
                for role in ("planner", "executor", "aggregator", "verifier"):
                    settings["models"][role][name] = value
        (home / "roma.toml").write_text(tomlkit.dumps(settings))
        async with inside(toolkits=[Toolkit("corpus", "Passages.", [Tool.of(look_up)])]) as host:
            results = [await host.solve(goal=goal, profile="measured", wait_seconds=3000) for goal in goals]
    assert all(result["status"] == "completed" for result in results), results
    calls = sum(result["usage"]["model_calls"] for result in results)
    return calls, sum(result["progress"]["total"] > 1 for result in results)


def _atomizer(options):
    model = {"model": options.model, "temperature": 0}
    return model | {"api_base": options.api_base} if options.api_base else model


async def main(options):
    lines = options.questions.read_text(encoding="utf-8").splitlines()[: options.limit]
    questions = [json.loads(line) for line in lines]
    steps = {each["question"]: [step["question"] for step in each["steps"]] for each in questions}
    if not options.model:
        for name, atomic in (("never split", True), ("always split", False)):
            calls, _ = await solve_all(steps, steps, atomic=atomic)
            print(f"{name}: {calls} calls for {len(steps)} questions")
        return
    calls, split = await solve_all(steps, steps, options=options)
    print(f"{options.model}: {calls} calls for {len(steps)} questions, of which it split {split}", flush=True)
    _, split = await solve_all(LARGE_JOBS, steps, options=options)
    print(f"Of {len(LARGE_JOBS)} jobs that should be split, it split {split}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", help="The atomizer. Without one, a script never splits, and then always does.")
    parser.add_argument("--api-base")
    parser.add_argument("--prompt", type=Path, help="In place of the shipped atomizer.md.")
    parser.add_argument("--limit", type=int, help="Take only the first so many questions.")
    anyio.run(main, parser.parse_args())
