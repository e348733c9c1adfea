"""A host's subagents, as scripts: each calls `work`, and remembers only what it was sent."""

import json
import re

from tests.harness import ModelCall, _text


def characters(result):
    return len(json.dumps(result, ensure_ascii=False, separators=(",", ":")))


class Worker:
    """`script(call)` is as for `Host.play`. A call's text is the prompt, after the shared parts that it names."""

    def __init__(self, host, run_id, script=lambda call: None):
        self.host = host
        self.run_id = run_id
        self.script = script
        self.name = None
        self.results = []
        self.shared = {}
        self.requests = []

    @property
    def next(self):
        return self.results[-1]["next"]

    @property
    def was_told_to_stop(self):
        return bool(self.results) and self.next.startswith("Stop")

    @property
    def all_it_was_sent(self):
        return "\n".join(
            text for result in self.results for text in (result["shared"], *(r["prompt"] for r in result["requests"]))
        )

    def read(self, request):
        """Fails if the prompt names a shared part that never came."""
        named = re.match(r"\[Only shared (.*?) apply", request["prompt"])
        parts = []
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", named[1] if named else ""):
            parts += [self.shared[str(number)] for number in range(int(first), int(last or first) + 1)]
        return ModelCall(request["role"], "\n\n".join([*parts, request["prompt"]]))

    def answers(self):
        calls = {request["id"]: self.read(request) for request in self.requests}
        return [{"id": request_id, "text": _text(self.script(call), call)} for request_id, call in calls.items()]

    async def call(self, **arguments):
        """Answer what the last call gave, and return the next requests."""
        if "answers" not in arguments:
            arguments["answers"] = self.answers()
        result = await self.host.work(run_id=self.run_id, worker=self.name, **arguments)
        self.name = result["worker"]
        self.results.append(result)
        self.shared |= dict(re.findall(r"<shared (\d+)>\n(.*?)\n</shared>", result["shared"], re.DOTALL))
        self.requests = result["requests"]
        return self.requests

    async def until_told_to_stop(self, **arguments):
        while not self.was_told_to_stop:
            await self.call(**arguments)
