"""The provider and the bank of one seed. Their ledgers are what the checks go by."""

import asyncio
import json
import math
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count

from tests.chaos import wire
from tests.chaos.job import TOKEN_PRICE

SECRETS = {"PROVIDER_KEY": "sk-chaos-4f9a1c77e2b04d6a", "BANK_TOKEN": "bank-0d51be93a6c8427f"}
ACCOUNT = {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}
TOOLS = [
    {"name": "pay", "description": "Pay an account.", "inputSchema": ACCOUNT},
    {"name": "invoices", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}},
]


@dataclass
class ModelCall:
    number: int
    process: int
    run_id: str
    role: str
    text: str
    sent: float
    ended: float = math.inf
    cost: float = 0.0
    """Nothing, if it was refused."""
    was_recorded_before: bool = False
    """The run's journal held a reply to this very prompt when it arrived."""

    @property
    def task(self):
        return self.text.partition("<task>")[2].partition("</task>")[0]


@dataclass
class Payment:
    number: int
    process: int
    trace: str
    account: str
    arrived: float
    ended: float = math.inf


class StandIns:
    def __init__(self, job, rng, is_recorded):
        self.calls = []
        self.payments = []
        self.log = ""
        """What the servers wrote to standard error."""
        self.is_provider_down = False
        self.is_bank_flaky = False
        """It pays, and then hangs up."""
        self.callers = asyncio.Queue()
        """The process behind each request, as it arrives."""
        self._job = job
        self._rng = rng
        self._is_recorded = is_recorded
        self._numbers = count(1)

    async def serve(self, reader, writer):
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            path, body = await wire.read_request(reader)
            _, name, process = path.split("/")
            serve = self._model if name == "model" else self._bank
            wire.write_reply(writer, *await serve(int(process), body))

    async def take_log(self, reader, writer):
        with closing(writer), suppress(OSError):
            while chunk := await reader.read(2**16):
                self.log += chunk.decode(errors="replace")

    async def _model(self, process, body):
        max_tokens = body.pop("max_tokens")
        call = ModelCall(next(self._numbers), process, **body)
        twins = [other for other in self.calls if (other.run_id, other.text) == (call.run_id, call.text)]
        call.was_recorded_before = any(self._is_recorded(twin) for twin in twins if twin.cost)
        self.calls.append(call)
        if self.is_provider_down:
            return 503, f"Overloaded. Your key is {SECRETS['PROVIDER_KEY']}."
        self.callers.put_nowait(process)
        tokens = self._rng.choice([max_tokens, max_tokens, max_tokens // 2])
        call.cost = tokens * TOKEN_PRICE
        await asyncio.sleep(self._rng.uniform(0.05, 0.6))
        reply = {"tokens": tokens, "notes": [f"bill-{call.number}."]}  # The journal keeps a reply's notes.
        said = self._job.reply(call)
        if isinstance(said, list):
            reply["calls"] = said
        else:
            reply["text"] = said if isinstance(said, str) else json.dumps(said)
        call.ended = time.monotonic()
        return 200, reply

    async def _bank(self, process, message):
        """An MCP server of the older protocol, with no sessions."""
        if message is None:
            return 405, None
        if "id" not in message:
            return 202, None
        reply = {"jsonrpc": "2.0", "id": message["id"]}
        match message["method"]:
            case "initialize":
                about = {"name": "bank", "version": "1"}
                reply["result"] = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": about}
            case "tools/list":
                reply["result"] = {"tools": TOOLS}
            case "tools/call":
                text = await self._call_tool(process, message["params"])
                reply["result"] = {"content": [{"type": "text", "text": text}]}
            case _:
                reply["error"] = {"code": -32601, "message": "Method not found"}
        return 200, reply

    async def _call_tool(self, process, parameters):
        if parameters["name"] == "invoices":
            return json.dumps(self._job.invoices)
        trace = parameters["_meta"]["traceparent"].split("-")[1]
        payment = Payment(next(self._numbers), process, trace, parameters["arguments"]["to"], time.monotonic())
        self.payments.append(payment)
        self.callers.put_nowait(process)
        await asyncio.sleep(self._rng.uniform(0.05, 0.4))
        payment.ended = time.monotonic()
        if self.is_bank_flaky:
            raise ConnectionError
        return f"Receipt #{payment.number}, for the holder of {SECRETS['BANK_TOKEN']}."
