"""The promises, checked after a seed has ended. Each check yields a sentence for each breach."""

import csv
import json
import re
from collections import Counter
from hashlib import sha256
from itertools import combinations
from pathlib import Path

from roma_engine.storage.records import FINAL
from tests.chaos.person import account_of
from tests.chaos.standins import SECRETS

DRAFT_SECONDS = 2  # A request that leaves this soon after a steer may have been written before it, on a busy machine.
EXPECTED_ERRORS = re.compile(
    r"Cannot (use the database|write|create)|That run (has ended|is still working)|met its limit|has stopped"
    r"|A person|is interrupted|Node .* was not found|stopped or lost its connection|cannot be reached|was cancelled"
)


class Evidence:
    """The stand-ins' ledgers and the person's notes, beside what the journals hold."""

    def __init__(self, job, machine, stand_ins, person):
        self.job = job
        self.machine = machine
        self.stand_ins = stand_ins
        self.person = person
        self.calls = [call for call in stand_ins.calls if call.role != "probe"]
        self.paid = [call for call in self.calls if call.cost]
        self.payments = stand_ins.payments
        outputs = machine.query("SELECT output FROM steps WHERE model <> '' AND state = 'done'")
        self.recorded = {int(number) for number in re.findall(r"bill-(\d+)\.", str(outputs))}
        self.lost = [call for call in self.paid if call.number not in self.recorded]
        # An inner run whose caller gave up on it may still have been at work when the seed ended.
        sql = "SELECT id FROM runs WHERE status = 'cancelled' OR (status = 'running' AND idle = 0)"
        self._stopped = {run_id for (run_id,) in machine.query(sql)} - set(person.live_runs)
        self._outer_runs = {sha256(run_id.encode()).hexdigest()[:32]: run_id for run_id in person.results}
        self._traces = dict(machine.query("SELECT run_id, json_extract(spec, '$.traceparent') FROM specs"))

    def payer(self, run_id):
        """The run whose budget a run spends."""
        traceparent = self._traces[run_id]
        return self._outer_runs.get(traceparent.split("-")[1]) if traceparent else run_id

    def was_struck(self, process, *kinds, after=0):
        blows = self.machine.blows
        return any(blow.process == process and blow.kind in kinds and blow.ended >= after for blow in blows)

    def was_cut_off(self, call):
        """Whether its process was killed or replaced since, or its run cancelled. A laptop's sleep is no excuse."""
        if self.was_struck(call.process, "kill", "freeze", after=call.sent - DRAFT_SECONDS):
            return True
        return call.run_id in self._stopped


def no_write_twice_unasked(seen):
    consents = set()
    for decided in seen.person.decisions:
        is_consent = decided.approval["kind"] == "retry" and decided.decision["decision"] == "approve"
        if is_consent and decided.was_applied is not False:
            consents.add((account_of(decided.approval), decided.run_id, decided.approval["id"]))
    repeats = Counter(account for account, _, _ in consents)
    for account, times in Counter(payment.account for payment in seen.payments).items():
        if times > 1 + repeats[account]:
            yield f"{account} was paid {times} times, with consent to {repeats[account]} repeats."


def no_write_missing(seen):
    if not any(result["status"] == "completed" for result in seen.person.results.values()):
        return
    refused = {account_of(each.approval) for each in seen.person.decisions if each.decision["decision"] == "reject"}
    for account in set(seen.job.accounts) - refused - {payment.account for payment in seen.payments}:
        yield f"A run was completed, but {account} was never paid."


def calls_of_one_reply_in_order(seen):
    for first in seen.payments:
        if not first.account.endswith("-1") or seen.was_struck(first.process, "freeze"):
            continue
        following = (first.trace, first.account.replace("-1", "-2"))
        if any((other.trace, other.account) == following and other.arrived < first.ended for other in seen.payments):
            yield f"{following[1]} was asked for before {first.account} was paid."


def budget_holds(seen):
    bills = Counter()
    for call in seen.stand_ins.calls:
        if call.number in seen.recorded or not seen.was_cut_off(call):
            bills[seen.payer(call.run_id)] += call.cost
    for run_id, cost in bills.items():
        if cost > seen.job.budget + 1e-9:
            yield f"{run_id} and its chains were billed ${cost:.3f}, with a budget of ${seen.job.budget}."


def one_owner(seen):
    recorded = [call for call in seen.paid if call.number in seen.recorded]
    for one, other in combinations(recorded, 2):
        overlap = one.sent < other.ended and other.sent < one.ended
        if overlap and one.run_id == other.run_id and one.process != other.process:
            yield f"Two processes recorded calls {one.number} and {other.number}, which were in flight together."


def no_recorded_call_bought_again(seen):
    for call in seen.calls:
        if call.was_recorded_before and not seen.was_struck(call.process, "freeze"):
            yield f"Call {call.number} ({call.role}, {call.task}) had its reply in the journal."


def paid_replies_kept(seen):
    for call in seen.lost:
        if not seen.was_cut_off(call):
            yield f"The reply to call {call.number} ({call.role}, {call.task}) is in no journal."


def no_secret_stored(seen):
    places = {str(path): path.read_bytes() for home in seen.machine.homes for path in home.rglob("*") if path.is_file()}
    places["the prompts"] = "".join(call.text for call in seen.calls).encode()
    places["the results"] = json.dumps([seen.person.results, seen.person.errors]).encode()
    places["the log"] = seen.stand_ins.log.encode()
    for place, content in places.items():
        for name, secret in SECRETS.items():
            if secret.encode() in content:
                yield f"{name} is in {place}."


def no_decision_dropped_silently(seen):
    sql = "SELECT run_id, node_id || '/' || path, output FROM steps WHERE role = 'approval' AND state = 'done'"
    standing = {(run_id, step_id): json.loads(output) for run_id, step_id, output in seen.machine.query(sql)}
    for decided in seen.person.decisions:
        stored = standing.get((decided.run_id, decided.approval["id"]), {})
        stands = decided.decision.items() <= stored.items()
        if decided.was_applied not in (None, stands):
            yield f"{decided.approval['id']} holds {stored}, yet {decided.decision} was told the opposite."


def later_requests_have_the_steer(seen):
    ended = {entry.number: entry.ended for entry in [*seen.paid, *seen.payments]}
    for call in seen.calls:
        # It was written after its process began, after each reply that it quotes, and shortly before it left.
        moments = [seen.machine.started[call.process]]
        moments += [ended[int(number)] for number in re.findall(r" #(\d+)", call.text)]
        if not seen.was_struck(call.process, "freeze", "sleep", after=call.sent - DRAFT_SECONDS):
            moments.append(call.sent - DRAFT_SECONDS)
        for mark in _marks(seen.person, call.run_id, max(moments)):
            if mark not in call.text:
                yield f"Call {call.number} ({call.role}, {call.task}) lacks {mark}"


def _marks(person, run_id, moment):
    """Of the guidance that a run had at that moment, from the runs that it redoes too."""
    marks = [steer.mark for steer in person.steers if steer.run_id == run_id and steer.confirmed < moment]
    if run_id in person.reruns:
        marks += _marks(person, *person.reruns[run_id])
    return marks


def every_item_is_one_row(seen):
    for run_id, result in seen.person.results.items():
        paths = [Path(artifact["path"]) for artifact in result["artifacts"] if artifact["name"] == "rows.csv"]
        if seen.job.invoices and result["status"] == "completed" and not paths:
            yield f"{run_id} has no table."
        for path in paths:
            rows = list(csv.DictReader(path.read_text().splitlines()))
            done = [row for row in rows if row["status"] == "completed"]
            if [row["item"] for row in rows] != seen.job.invoices:
                yield f"{run_id} has rows for {[row['item'] for row in rows]}."
            if any(row["item"] != f"invoice-{row['number']}" for row in done):
                yield f"{run_id} has a row with another item's value."
            if result["status"] == "completed" and done != rows:
                yield f"{run_id} is completed, and some of its rows are not."


def every_run_ends(seen):
    if not seen.person.results:
        yield "No run began."
    for run_id, result in seen.person.results.items():
        if result["status"] not in FINAL:
            yield f"{run_id} is still {result['status']}: {result['error']}"


def no_unexplained_error(seen):
    for error in set(seen.person.errors):
        if not EXPECTED_ERRORS.search(error):
            yield error
    if re.search("Traceback|internal error", seen.stand_ins.log):
        yield seen.stand_ins.log[-3000:]


def databases_sound(seen):
    for (verdict,) in seen.machine.query("PRAGMA integrity_check"):
        if verdict != "ok":
            yield verdict
    sql = "SELECT id FROM runs WHERE model_calls <> (SELECT total(model_calls) FROM steps WHERE run_id = id)"
    for (run_id,) in seen.machine.query(sql):
        yield f"The usage of {run_id} is not that of its steps."


CHECKS = (
    no_write_twice_unasked,
    no_write_missing,
    calls_of_one_reply_in_order,
    budget_holds,
    one_owner,
    no_recorded_call_bought_again,
    paid_replies_kept,
    no_secret_stored,
    no_decision_dropped_silently,
    later_requests_have_the_steer,
    every_item_is_one_row,
    every_run_ends,
    no_unexplained_error,
    databases_sound,
)
