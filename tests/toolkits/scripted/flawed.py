"""An MCP server on stdio that lists what a file tells it to, and answers a call with the text that the call gives it.

The file holds `pages`, from cursors to results, and perhaps `capabilities`. It is read again for every request.
"""

import json
import sys
from pathlib import Path


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def handle(request, script):
    params = request.get("params", {})
    arguments = params.get("arguments", {})
    match request["method"]:
        case "initialize":
            capabilities = {"tools": {}, **script.get("capabilities", {})}
            info = {"name": "flawed", "version": "1"}
            return {"protocolVersion": "2025-11-25", "capabilities": capabilities, "serverInfo": info}
        case "tools/list":
            return script["pages"].get(params.get("cursor", "first"))
        case "tools/call" if "task" in params:
            return {"task": {"taskId": "t1", "status": "working"}}
        case "tasks/result":
            return {"content": [{"type": "text", "text": f"did {params['taskId']}"}]}
        case "tools/call":
            for line in arguments.get("lines", ()):
                print(line.replace("$ID", str(request["id"])), flush=True)
            return arguments.get("result", "nothing")
    return None


if __name__ == "__main__":
    for line in sys.stdin:
        request = json.loads(line)
        if "id" in request:
            result = handle(request, json.loads(Path(sys.argv[1]).read_text()))
            if result is None:
                send(id=request["id"], error={"code": -32601, "message": "Not found"})
            elif result != "nothing":
                send(id=request["id"], result=result)
