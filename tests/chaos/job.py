"""The job that a seed gives, and what the model says about it."""

import re

from tests.items import items_of
from tests.provider import plan

REPLY_TOKENS = 1000
TOKEN_PRICE = 1e-5  # So a call reserves a cent. Prompts are free.
AMPLE_USD = 5.0
GOAL = "Settle the accounts"
ROW = {"type": "object", "properties": {"number": {"type": "integer"}}, "required": ["number"]}


def direct(name, tool, **arguments):
    return {"id": name, "goal": name, "atomic": True, "executors": [tool], "arguments": arguments}


def paying(account):
    return {"name": "bank__pay", "arguments": {"to": account}}


class Job:
    def __init__(self, rng):
        self._rng = rng
        self.transfers = [f"transfer{number}" for number in range(rng.randint(1, 2))]
        """Leaves whose one reply makes two payments, to NAME-1 and then NAME-2."""
        self.chains = [f"chain{number}" for number in range(rng.choice([0, 0, 0, 0, 1, 2]))]
        """Each is a run on the inner server, which pays the account of the same name."""
        self.invoices = [f"invoice-{number}" for number in range(rng.choice([0, 5, 7]))]
        self.budget = rng.choice([AMPLE_USD, AMPLE_USD, rng.randint(5, 15) / 100])
        self.review = rng.choice([[], [], ["plan"], ["answer"]])
        self.consent = rng.choice(["never", "never", "writes"])
        self._needs_repair = rng.random() < 0.3
        self._tries = rng.randint(1, 2)
        """How often a repair asks to pay the fee, which is paid already."""
        self.subtasks = self._plan()

    @property
    def accounts(self):
        """Every account that the job pays."""
        return ["fee", *self.chains, *(f"{name}-{part}" for name in self.transfers for part in (1, 2))]

    def _plan(self):
        rng = self._rng
        subtasks = [direct("fee", "bank__pay", to="fee")]
        subtasks += [{"id": name, "executors": ["bank"]} for name in self.transfers]
        for name in self.chains:
            inner = plan(*(f"{name} part {number}" for number in range(2)), direct("pay", "bank__pay", to=name))
            review = rng.choice([[], [], ["answer"]])
            subtasks.append(direct(name, "inner__solve", goal=name, subtasks=inner["subtasks"], review=review))
        if self.invoices:
            subtasks.append(direct("list", "bank__invoices"))
            subtasks.append({"id": "rows", "for_each": "list", "batch": 3, "output_schema": ROW})
        if rng.random() < 0.4:
            subtasks.append({"id": "question", "executors": ["human"]})
        for number in range(2):
            subtasks.append({"id": f"note{number}", "depends_on": [rng.choice(subtasks)["id"]]})
        return plan(*subtasks)["subtasks"]

    def reply(self, call):
        """Text, JSON, or a list of tool calls."""
        match call.role:
            case "atomizer":
                return {"atomic": call.task != GOAL}
            case "planner":
                return self._planned(call)
            case "verifier":
                is_first = call.task == GOAL and "paid again" not in call.text
                return {"ok": not (self._needs_repair and is_first), "feedback": "The fee may be unpaid."}
            case "aggregator" if "result of again" in call.text:
                return f"paid again, after #{call.number}"
            case "executor" if items := items_of(call):
                return self._rows(items)
            case "executor" if invoice := re.search(r"invoice-(\d+)", call.task):
                return {"number": int(invoice[1])}
            case "executor" if call.task in self.transfers and "<tool_output" not in call.text:
                return [paying(f"{call.task}-1"), {"name": "bank__invoices"}, paying(f"{call.task}-2")]
            case "executor" if call.task.startswith("again") and self._wants_to_pay(call):
                return [paying("fee")]
        return f"result of {call.task} #{call.number}"

    def _wants_to_pay(self, call):
        """It insists only on a call that was held back. A conversation may repeat its own call unasked."""
        outputs = call.text.count("<tool_output of")
        return not outputs or (outputs < self._tries and "NOT made again" in call.text)

    def _planned(self, call):
        if call.task != GOAL:
            return {"atomic": True}
        if "<last_attempt" in call.text or "<subtask_result" in call.text:
            return plan({"id": f"again{call.number}", "executors": ["bank"]})
        return {"subtasks": self.subtasks}

    def _rows(self, items):
        rows = {key: {"number": int(re.search(r"invoice-(\d+)", content)[1])} for key, content in items.items()}
        if self._rng.random() < 0.3:
            rows.popitem()  # As real models do.
        return rows
