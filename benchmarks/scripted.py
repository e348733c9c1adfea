"""The scripted provider that the benchmarks call, in a process of its own.

A goal ending in `@N` takes N milliseconds. PUT /script sets the plans, by goal, the rate limit and the outage;
GET /calls returns and clears the log of calls.
"""

import asyncio
import json
import re
import socket
import time
from collections import deque

from aiohttp import web

script, log, accepted = {"plans": {}}, [], deque()


def reply_to(role, task, prompt):
    if item_ids := re.findall(r'<item id="(\w+)">', prompt):
        return json.dumps(dict.fromkeys(item_ids, "card"))
    if role == "atomizer":
        return json.dumps({"atomic": task not in script["plans"]})
    if role == "planner":
        return json.dumps({"subtasks": script["plans"][task]})
    if match := re.match(r"list (\d+)", task):
        return json.dumps(list(range(int(match[1]))))
    return f"result of {task} ".ljust(200, ".")


def is_in_outage(now):
    """An outage begins with the request after the first `outage_after`, and lasts `outage_seconds`."""
    if len(log) < script.get("outage_after", float("inf")):
        return False
    return now - script.setdefault("outage_began", now) < script["outage_seconds"]


async def complete(request):
    body, now = await request.json(), time.monotonic()
    prompt = body["messages"][1]["content"]
    task = prompt.partition("<task>")[2].partition("</task>")[0]
    while accepted and accepted[0] <= now - 1:
        accepted.popleft()
    refused = len(accepted) >= script.get("per_second", float("inf"))
    is_down = is_in_outage(now)
    characters = sum(len(message["content"]) for message in body["messages"])
    entry = {"role": body["model"], "task": task, "at": now, "refused": refused, "characters": characters}
    log.append(entry | ({"messages": body["messages"]} if script.get("keep") else {}))
    if is_down:
        return web.json_response({"error": {"message": "Service Unavailable"}}, status=503)
    if refused:
        return web.json_response({"error": {"message": "Too fast."}}, status=429, headers=script.get("headers"))
    accepted.append(now)
    if delay := re.search(r"@(\d+)$", task):
        await asyncio.sleep(int(delay[1]) / 1000)
    choice = {"index": 0, "message": {"role": "assistant", "content": reply_to(body["model"], task, prompt)}}
    usage = {"prompt_tokens": characters // 4, "completion_tokens": 50, "total_tokens": characters // 4 + 50}
    return web.json_response(
        {"id": "x", "model": body["model"], "choices": [choice | {"finish_reason": "stop"}], "usage": usage}
    )


async def set_script(request):
    script.clear()
    script.update(await request.json())
    log.clear()
    return web.Response()


async def take_log(request):
    taken, log[:] = log[:], []
    return web.json_response(taken)


if __name__ == "__main__":
    app = web.Application(client_max_size=2**26)
    app.add_routes(
        [web.post("/v1/chat/completions", complete), web.put("/script", set_script), web.get("/calls", take_log)]
    )
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, print=None, backlog=2048)
