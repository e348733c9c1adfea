"""An MCP server of the handshake era on stdio, written against the wire so that it can misbehave.

Flags: --stubborn ignores the end of its input and SIGTERM, --fragile exits on an unknown method, --mute never answers,
--crash exits at once, --tools=a,b adds tools that return their own names, --label=X prefixes those.
"""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
FLAGS = dict(argument.partition("=")[::2] for argument in sys.argv[1:])
EXTRA = [name for name in FLAGS.get("--tools", "").split(",") if name]
READS = [
    "echo",
    "gate",
    "reply",
    "big",
    "picture",
    "whoami",
    "meet",
    "ask",
    "sleep",
    "freeze",
    "spawn",
    "grow",
    "crash",
]
WRITES = ["append", "die"]
output, barriers, answers = threading.Lock(), {}, {}


def send(**message):
    with output:
        print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def text(value):
    return {"content": [{"type": "text", "text": value if isinstance(value, str) else json.dumps(value)}]}


def call(name, arguments, meta):
    if name in ("append", "die") and "path" in arguments:
        with open(arguments["path"], "a") as file:
            file.write(arguments.get("text", name) + "\n")
    match name:
        case "echo" | "append":
            return text(arguments["text"])
        case "reply":
            return arguments
        case "big":
            return text("hay straw\n" * 100_000 + "the needle is 4711\n" + "hay straw\n" * 100_000)
        case "picture":
            return {"content": [{"type": "image", "mimeType": "image/png", "data": PNG}]}
        case "whoami":
            return text({"pid": os.getpid(), "cwd": os.getcwd(), "env": dict(os.environ), "meta": meta})
        case "meet":
            try:
                barrier = barriers.setdefault(arguments["count"], threading.Barrier(arguments["count"]))
                barrier.wait(arguments.get("seconds", 60))
            except threading.BrokenBarrierError:
                return text("alone")
            return text(f"met in {os.getpid()}")
        case "ask":
            key = f"ask{time.monotonic_ns()}"
            answers[key] = queue.Queue()
            send(id=key, method="elicitation/create", params=arguments)
            return text(answers[key].get())
        case "sleep":
            time.sleep(arguments["seconds"])
            return text("slept")
        case "gate":
            with open(arguments["path"], "w") as file:
                file.write(str(os.getppid()))
            while not os.path.exists(arguments["path"] + ".open"):
                time.sleep(0.02)
            return text("opened")
        case "spawn":
            deaf = "import signal, time; signal.signal(15, signal.SIG_IGN); time.sleep(120)"
            return text([os.getppid(), os.getpid(), subprocess.Popen([sys.executable, "-c", deaf]).pid])
        case "grow":
            EXTRA.append("grown")
            send(method="notifications/tools/list_changed")
            return text("grew")
        case "die" | "crash":
            print("out of cheese", file=sys.stderr, flush=True)
            os._exit(3)
    return text(FLAGS.get("--label", "") + name)


def handle(request):
    params = request.get("params", {})
    match request["method"]:
        case "initialize":
            info = {"name": "legacy", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {"tools": {}}, "serverInfo": info}
        case "tools/list":
            names, start = [*READS, *WRITES, *EXTRA], int(params.get("cursor", 0))
            result = {"tools": [describe(name) for name in names[start : start + 5]]}
            if start + 5 < len(names):
                result["nextCursor"] = str(start + 5)
        case "tools/call":
            result = call(params["name"], params.get("arguments", {}), params.get("_meta"))
        case _ if "--fragile" in FLAGS:
            os._exit(1)
        case _:
            result = {"error": {"code": -32601, "message": "Method not found"}}
    send(id=request["id"], **(result if "error" in result else {"result": result}))


def describe(name):
    tool = {"name": name, "description": f"The tool {name}.", "inputSchema": {"type": "object"}}
    return tool if name in WRITES else tool | {"annotations": {"readOnlyHint": True}}


if __name__ == "__main__":
    if "--starts" in FLAGS:
        with open(FLAGS["--starts"], "a") as starts:
            starts.write(f"{os.getpid()}\n")
    if "--crash" in FLAGS:
        sys.exit(f"The key {os.environ.get('API_KEY')} has expired")
    if "--stubborn" in FLAGS:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    frozen = "--mute" in FLAGS
    for line in sys.stdin.buffer:
        message = json.loads(line)
        frozen = frozen or message.get("params", {}).get("name") == "freeze"
        if frozen or "id" not in message:
            continue
        if "method" in message:
            threading.Thread(target=handle, args=[message], daemon=True).start()
        else:
            answers[message["id"]].put(message.get("result") or message["error"])
    if "--stubborn" in FLAGS:
        time.sleep(120)
