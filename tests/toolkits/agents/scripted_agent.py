"""An ACP agent whose task's last paragraph is a Python program, which calls the functions below.

It appends what it is sent to the file that its first argument names. Further arguments are faults for it to have.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

LOG, *FAULTS = sys.argv[1:]
OPTIONS = [{"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_always", "allow_once", "reject_once")]
ids = itertools.count(1)
result = {}


class Refusal(Exception):
    """Becomes an error with this code and message."""


def log(**entry):
    with open(LOG, "a") as file:
        file.write(json.dumps(entry) + "\n")


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def update(name, **fields):
    send(method="session/update", params={"sessionId": "s", "update": {"sessionUpdate": name, **fields}})


def say(text):
    update("agent_message_chunk", content={"type": "text", "text": text})


def cost(dollars):
    update("usage_update", used=10, size=1000, cost={"amount": dollars, "currency": "USD"})


def ask(kind, title, path=None, **raw):
    """Whether the action is allowed. The request itself has only the call's id, as the protocol permits."""
    call = f"call{next(ids)}"
    locations = [{"path": os.path.join(os.getcwd(), path)}] if path else []
    update("tool_call", toolCallId=call, title=title, kind=kind, status="pending", locations=locations, rawInput=raw)
    params = {"sessionId": "s", "toolCall": {"toolCallId": call}, "options": OPTIONS}
    send(id=call, method="session/request_permission", params=params)
    chosen = json.loads(sys.stdin.readline())["result"]["outcome"].get("optionId")
    log(asked=title, chosen=chosen)
    is_allowed = chosen == "allow_once"
    update("tool_call_update", toolCallId=call, status="completed" if is_allowed else "failed", rawOutput="output")
    return is_allowed


def write(path, text):
    if ask("edit", f"Write {path}", path):
        Path(path).write_text(text)


def wait_for(path):
    log(waiting=str(path))
    while not os.path.exists(path):
        time.sleep(0.02)


def hang():
    """With one child in its process group, and one that has left it."""
    children = [subprocess.Popen(["sleep", "100"], start_new_session=leaves) for leaves in (False, True)]
    log(pids=[os.getpid(), *(child.pid for child in children)])
    time.sleep(100)


def answer(method, params):
    if method == "initialize":
        return {"protocolVersion": 1}
    if method == "session/new":
        if "no-login" in FAULTS:
            raise Refusal(-32000, "Authentication required")
        modes = ["auto"] if "no-mode" in FAULTS else ["auto", "default", "read-only"]
        available = [{"id": mode, "name": mode} for mode in modes]
        return {"sessionId": "s", "modes": {"currentModeId": "auto", "availableModes": available}}
    if method == "session/set_mode" and "stuck-mode" in FAULTS:
        raise Refusal(-32603, "Not now")
    if method == "session/prompt":
        prompt = params["prompt"][0]["text"]
        log(prompt=prompt, folder=os.getcwd(), environment=dict(os.environ))
        result.clear()
        result["stopReason"] = "end_turn"
        task = re.search(r"<task>(.*)</task>", prompt, re.DOTALL)
        exec(task[1].split("\n\n")[-1].strip() if task else "say('Heard.')", globals() | {"prompt": prompt})
        return result
    return {}


print("A banner, which is no JSON.", flush=True)
if "no-start" in FAULTS:
    sys.exit("Unknown flag")
for line in sys.stdin:
    message = json.loads(line)
    if "id" in message and "method" in message:
        log(method=message["method"], params=message["params"])
        try:
            send(id=message["id"], result=answer(message["method"], message["params"]))
        except Refusal as refusal:
            send(id=message["id"], error={"code": refusal.args[0], "message": refusal.args[1]})
