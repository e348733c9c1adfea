"""What `next` tells the host about handing requests out, and what it tells a worker."""

from roma_engine.storage.tables.claims import Claims

MANY_REQUESTS = 8  # From here on, answering in the host's own conversation costs more than starting subagents.
WORKERS = 4

ANSWER = "Send your answers with work."
FIRST_ANSWER = (
    "You are this run's model. Read each prompt with the shared parts that it names, and no others. Keep those in "
    "mind, since none is sent twice. Whatever it asks you to reply, a call of a tool that it lists too, is the text "
    "of your answer: call work with run_id, worker and answers [{id: the request's id, text}]. If you no longer have "
    "what a prompt points to, answer SEND WHOLE."
)
CALL_AGAIN = "Nothing is free yet, but more may follow. Call work again with run_id and worker."
STILL_HELD = "You still hold {ids}. Answer with work, or call it without answers to be sent those again."
SUPERSEDED = "A later call of this worker has taken over. Go on from that one's result."
ENDED = "Stop: the run has ended. Report only that it is {status}."
NEEDS_THE_HOST = "Stop: the run cannot go on without whoever started you. Report only that its status is {status}."
FULL = "Stop: your context is filling up. Your answers are kept. Report only that a new worker should take your place."
IDLE = "Stop: there has been nothing for you for a long time. Report only that the run is still going."
LEFT = "Stop: your answers are kept, and what you held is free for others."

_BIAS = {
    "verifier": "The worker that verified the answer had written it, or part of it: no other was there.",
    "executor": "{count:,} votes were cast by a worker that had voted on that item already: no other was there.",
}


def hand_out(run_id: str, at_work: int) -> str:
    """For the host of a delegated run that has requests. Unless told not to, Codex copies its history to a subagent."""
    words = (
        f'"Call the roma-mcp tool work with run_id {run_id}. Answer each request that it gives you, send the answers '
        'in your next work call, and go on until its next says to stop. Then report in one line."'
    )
    then = "When they have returned, call solve with only this run_id."
    if at_work:
        return (
            f"Workers at this run: {at_work}. Wait for your subagents. {then} To replace one that has stopped, start "
            f"a new subagent with exactly these words: {words}"
        )
    return (
        f"Start {WORKERS} subagents at once (or as many as you can), without this conversation's history, each with "
        f"exactly these words: {words} {then} If you have no subagents, follow those words yourself."
    )


def suggest_delegating(requests: int) -> str:
    return (
        f"But {requests:,} requests wait. If you can start subagents, delegate to them, which spares your context: "
        "call solve with only this run_id and delegate true."
    )


async def bias_warnings(claims: Claims, run_id: str) -> list[str]:
    counts = await claims.count_biased(run_id)
    return [warning.format(count=counts[role]) for role, warning in _BIAS.items() if role in counts]
