"""How well a real model labels and counts messages: through this product in several ways, and through a bare script.

    python -m benchmarks.accuracy FOLDER --model PROVIDER/NAME [--api-base URL] [--method NAME ...]

FOLDER holds messages.csv (id, then the text) and labels.csv (id, then the right label). It calls the model, so it may
cost money, and CI never runs it. docs/accuracy.md has the method and the results.
"""

import argparse
import csv
import json
import os
import random
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path

import anyio
import psutil
import tomlkit

from roma_server.evaluation.scoring import paired_difference, wilson
from tests.harness import inside
from tests.items import table_of

A_DAY = 86_400  # Seconds. No limit on time is to decide the result.
VOTING_TEMPERATURE = 0.7  # At 0, every vote would be the same.
USAGE = ("model_calls", "input_tokens", "cached_tokens", "output_tokens")


@dataclass
class Job:
    header: list
    messages: dict
    """The text, by id."""
    truth: dict
    """The right label, by id."""
    labels: list


@dataclass
class Outcome:
    counts: dict
    usage: dict
    given: dict = field(default_factory=dict)
    """The label that each message got, by id. A method that only counts has none."""
    status: str = "completed"
    ids: list = field(default_factory=list)
    seconds: float = 0
    own_seconds: float = 0
    """Of CPU time, as is the next."""
    server_seconds: float | None = None


def read_job(folder, rows=None, seed=0):
    header, *messages = _read_csv(folder / "messages.csv")
    truth = dict(_read_csv(folder / "labels.csv")[1:])
    if rows:
        chosen = random.Random(seed).sample(range(len(messages)), rows)
        messages = [messages[index] for index in sorted(chosen)]
    return Job(header, dict(messages), truth, sorted(set(truth.values())))


def _read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def _object_of(properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# The methods


async def bare(job, options):
    """What one would write without this product: a loop with one call for each message."""
    import litellm

    schema = _object_of({"label": {"type": "string", "enum": job.labels}})
    instructions = f"Classify the message as one of: {', '.join(job.labels)}. Reply in JSON."
    given = {}
    usage = Counter()
    for message_id, text in job.messages.items():
        response = await litellm.acompletion(
            model=options.model,
            api_base=options.api_base,
            messages=[{"role": "system", "content": instructions}, {"role": "user", "content": text}],
            response_format={"type": "json_schema", "json_schema": {"name": "reply", "schema": schema, "strict": True}},
            temperature=0,
            drop_params=True,
        )
        given[message_id] = json.loads(response.choices[0].message.content)["label"]
        usage["model_calls"] += 1
        usage["input_tokens"] += response.usage.prompt_tokens
        usage["cached_tokens"] += getattr(response.usage.prompt_tokens_details, "cached_tokens", 0) or 0
        usage["output_tokens"] += response.usage.completion_tokens
    return Outcome(dict(Counter(given.values())), dict(usage), given)


async def undecomposed(job, options):
    """One agent is given every message, and is asked for the counts. It has no tools and no verifier."""
    with _home(options, toolkits=[], verify="off"):
        result = await _solve(
            goal=f"Each line of the context is a message. Count those with each label: {', '.join(job.labels)}.",
            context="\n".join(job.messages.values()),
            output_schema=_object_of({label: {"type": "integer"} for label in job.labels}),
            max_depth=0,
        )
    return Outcome(result.get("data") or {}, result["usage"], status=result["status"])


async def collection(job, options):
    return await _classify(job, options, batch=1)


async def batch(job, options):
    return await _classify(job, options, batch=options.batch)


async def votes(job, options):
    return await _classify(job, options, temperature=VOTING_TEMPERATURE, batch=1, votes=options.votes)


METHODS = {method.__name__: method for method in (bare, undecomposed, collection, batch, votes)}


async def _classify(job, options, temperature=0, **parameters):
    """The shipped recipe, with the default toolkits and verifier, on the file as its owner has it."""
    with _home(options, temperature) as root:
        path = root / "messages.csv"
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([job.header, *job.messages.items()])
        parameters |= {"labels": job.labels, "by": "row"}
        result = await _solve(recipe="classify", files=[str(path)], parameters=parameters)
        labels = [row["label"] for row in table_of(result, "labels")]
    given = dict(zip(job.messages, labels, strict=True))
    return Outcome(dict(Counter(labels)), result["usage"], given, result["status"])


@contextmanager
def _home(options, temperature=0, **settings):
    """A fresh ROMA_HOME that asks one thing at a time, as the bare script does. Yields a folder that it may read."""
    model = {"model": options.model, "temperature": temperature, "timeout_seconds": A_DAY}
    if options.api_base:
        model["api_base"] = options.api_base
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as root:
        settings["roots"] = [root]
        settings["limits"] = {"max_concurrency": 1, "max_seconds": A_DAY}
        settings["models"] = {"default": model}
        (Path(home) / "roma.toml").write_text(tomlkit.dumps(settings), encoding="utf-8")
        os.environ["ROMA_HOME"] = home
        yield Path(root)


async def _solve(**arguments):
    async with inside() as host:
        result = await host.solve(**arguments)
        while result["status"] == "running":
            result = await host.solve(run_id=result["run_id"])
    if result["status"] not in ("completed", "partial"):
        raise SystemExit(f"The run is {result['status']}: {result['error'] or result['next']}")
    return result


# Measuring and reporting


async def measure(name, job, options):
    import litellm  # noqa: F401  # Every method needs it, so none is charged for loading it.

    own_before = _cpu_seconds(os.getpid())
    server_before = _cpu_seconds(options.server_pid) if options.server_pid else None
    started = time.perf_counter()
    outcome = await METHODS[name](job, options)
    outcome.seconds = time.perf_counter() - started
    outcome.own_seconds = _cpu_seconds(os.getpid()) - own_before
    if options.server_pid:
        outcome.server_seconds = _cpu_seconds(options.server_pid) - server_before
    outcome.ids = list(job.messages)
    return outcome


def _cpu_seconds(pid):
    """Of a process and all below it, living or ended."""
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children(recursive=True)))


def figures(outcome, truth, script=None):
    """`script` is the bare script's outcome, which is compared on the rows that both have."""
    true_counts = Counter(truth[message_id] for message_id in outcome.ids)
    found = {"status": outcome.status, "rows": len(outcome.ids)}
    if outcome.given:
        right = sum(label == truth[message_id] for message_id, label in outcome.given.items())
        low, high = wilson(right, len(outcome.ids))
        found["rows right"] = f"{right} (95% interval {low:.0%} to {high:.0%})"
    errors = [abs(outcome.counts.get(label, 0) - true_counts[label]) for label in set(truth.values())]
    found["counts off by, in all"] = sum(errors)
    found |= {name.replace("_", " "): outcome.usage.get(name, 0) for name in USAGE}
    found["seconds"] = round(outcome.seconds, 1)
    found["own CPU seconds"] = round(outcome.own_seconds, 1)
    if outcome.server_seconds is not None:
        found["server's CPU seconds"] = round(outcome.server_seconds, 1)
    if script and script is not outcome:
        found |= _beside(script, outcome, truth)
    return found


def _beside(script, outcome, truth):
    pace = outcome.seconds / len(outcome.ids)
    found = {"seconds a row / the bare script's": round(pace / (script.seconds / len(script.ids)), 2)}
    if outcome.server_seconds and script.server_seconds:
        ours, theirs = ((each.own_seconds + each.server_seconds) / len(each.ids) for each in (outcome, script))
        found["CPU seconds a row / the bare script's"] = round(ours / theirs, 2)
    shared = outcome.given.keys() & script.given.keys()
    if shared:
        pairs = Counter((outcome.given[key] == truth[key], script.given[key] == truth[key]) for key in shared)
        ahead, low, high = paired_difference(pairs[1, 1], pairs[1, 0], pairs[0, 1], pairs[0, 0])
        found["the bare script, on the same rows"] = f"{pairs[1, 1] + pairs[0, 1]} of {len(shared)}"
        found["points ahead of it"] = f"{100 * ahead:+.1f} (95% interval {100 * low:+.1f} to {100 * high:+.1f})"
    return found


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True, help="As LiteLLM names it. Its key comes from the environment.")
    parser.add_argument("--api-base")
    parser.add_argument("--method", action="append", choices=METHODS, help="Repeat for more. By default, all.")
    parser.add_argument("--rows", type=int, help="Take so many rows, at random.")
    parser.add_argument("--seed", type=int, default=0, help="For --rows.")
    parser.add_argument("--batch", type=int, default=20, help="Rows a call, for the method batch.")
    parser.add_argument("--votes", type=int, default=3, help="Votes a row, for the method votes.")
    parser.add_argument("--server-pid", type=int, help="A local model's process, whose CPU time is then reported.")
    parser.add_argument("--results", type=Path, help="A folder that keeps each method's last outcome, to compare.")
    return parser.parse_args(arguments)


async def main(options):
    os.environ["LITELLM_OFFLINE_MODE"] = "true"  # Otherwise importing it fetches a list of prices.
    job = read_job(options.folder, options.rows, options.seed)
    outcomes = {}
    if options.results:
        options.results.mkdir(parents=True, exist_ok=True)
        outcomes = {path.stem: Outcome(**json.loads(path.read_text())) for path in options.results.glob("*.json")}
    for name in options.method or METHODS:
        outcomes[name] = await measure(name, job, options)
        if options.results:
            (options.results / f"{name}.json").write_text(json.dumps(asdict(outcomes[name])))
    for name in filter(outcomes.__contains__, METHODS):
        print(name)
        for figure, value in figures(outcomes[name], job.truth, outcomes.get("bare")).items():
            print(f"  {figure:<40} {value}")


if __name__ == "__main__":
    anyio.run(main, parse())
