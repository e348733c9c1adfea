"""The MCP project's own reference servers as leaves. Only the model is scripted."""

import json
import re
import socket
import subprocess
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest

from tests.harness import inside, stdio
from tests.outside import program
from tests.provider import calling, provider, splitting
from tests.toolkits.scripted.support import Person, direct, loaded, set_up

SUBJECTS = ["Plant the orchard", "Prune the pears", "Graft the apples", "Pick the plums"]


def documented(heading):
    """The first JSON example under a heading of the docs page."""
    page = (Path(__file__).parents[2] / "docs" / "mcp-servers.md").read_text(encoding="utf-8")
    return re.search(rf"{heading}\n.*?```json\n(.*?)```", page, re.DOTALL)[1]


@pytest.fixture
def repository(tmp_path):
    git = [program("git"), "-C", str(tmp_path / "project"), "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    (tmp_path / "project").mkdir()
    subprocess.run([*git, "init", "-q"], check=True)
    for subject in SUBJECTS:
        subprocess.run([*git, "commit", "-q", "--allow-empty", "--no-gpg-sign", "-m", subject], check=True)
    return tmp_path / "project"


async def test_the_git_example_of_the_docs(home, repository, tmp_path):
    (notes := tmp_path / "notes").mkdir()
    summary = notes / "summary.md"
    text = documented("## From a host's config to a first run")
    servers = json.loads(text.replace("/path/to/project", str(repository)).replace("/path/to/notes", str(notes)))
    git, filesystem = servers["mcpServers"]["git"], servers["mcpServers"]["filesystem"]
    # The pinned installations take the place of uvx and npx.
    git.update(command=program("mcp-server-git"), args=git["args"][1:])
    filesystem.update(command=program("mcp-server-filesystem"), args=filesystem["args"][2:])

    def work(call):
        if call.role != "executor" or call.tool_outputs:
            return call.tool_outputs[0] if call.tool_outputs else None
        if call.task == "find":
            return calling(("git__git_log", {"repo_path": str(repository), "max_count": 3}))
        found = [subject for subject in reversed(SUBJECTS) if subject in call.text]
        return calling(("filesystem__write_file", {"path": str(summary), "content": "\n".join(found)}))

    steps = [{"id": "find", "executors": ["git"]}, {"id": "save", "executors": ["filesystem"], "depends_on": ["find"]}]
    with provider(splitting("summarise", *steps, then=work)) as model:
        set_up(home, model.settings(), git=git, filesystem=filesystem)
        async with stdio(home) as host:
            result = await host.solve(goal="summarise", wait_seconds=120)
            (approval,) = result["approvals"]
            assert (approval["tool"], summary.exists()) == ("filesystem__write_file", False)
            result = await host.approve(run_id=result["run_id"], approval_ids=[approval["id"]])
    assert result["status"] == "completed"
    assert summary.read_text().splitlines() == SUBJECTS[:0:-1]


async def test_direct_calls_to_memory_and_time(home, tmp_path):
    memory = {"command": program("mcp-server-memory"), "env": {"MEMORY_FILE_PATH": str(tmp_path / "memory.jsonl")}}
    set_up(home, '[servers.memory]\napproval = "never"', memory=memory, time={"command": program("mcp-server-time")})
    subtasks = [
        direct("put", "memory__create_entities", entities=[{"name": "Elm", "entityType": "tree", "observations": []}]),
        direct("get", "memory__read_graph") | {"depends_on": ["put"]},
        {"id": "zones", "goal": "zones", "atomic": True},
        direct("each", "time__convert_time", source_timezone="UTC", time="12:00", target_timezone="{item}")
        | {"for_each": "zones"},
    ]
    async with inside(lambda call: ["Asia/Tokyo", "Asia/Kolkata"] if call.task == "zones" else None) as host:
        result = await host.solve(goal="job", subtasks=subtasks)
        graph, times = [(await host.get_trace(run_id=result["run_id"], node_id=n))["result"] for n in ("0.2", "0.4")]
    assert result["status"] == "completed"
    assert json.loads(graph)["entities"][0]["name"] == "Elm"
    assert ("T21:00" in times, "T17:30" in times) == (True, True)


@asynccontextmanager
async def everything(transport):
    command = [program("mcp-server-everything"), transport]
    if transport == "stdio":
        yield {"command": command[0], "args": command[1:]}
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {"PORT": str(port), "PATH": str(Path(program("node")).parent)}
    async with await anyio.open_process(command, env=env, stdout=subprocess.DEVNULL, stderr=None) as process:
        try:
            with anyio.fail_after(60):
                while process.returncode is None:
                    with suppress(OSError):
                        await (await anyio.connect_tcp("127.0.0.1", port)).aclose()
                        break
                    await anyio.sleep(0.05)
            yield {"url": f"http://127.0.0.1:{port}/{'sse' if transport == 'sse' else 'mcp'}"}
        finally:
            process.kill()


@pytest.mark.parametrize("transport", ["stdio", "streamableHttp", "sse"])
async def test_everything_on_each_transport(tmp_path, transport):
    run = Person(tmp_path / "workspace", replies=['{"name": "Elm"}'])
    async with everything(transport) as entry, loaded(tmp_path, entry) as server:
        assert "Zürich" in (await run.use(server, "echo", message="Zürich")).text
        (image,) = (await run.use(server, "get-tiny-image")).images
        assert (run.folder / image).read_bytes().startswith(b"\x89PNG")
        assert "temperature" in (await run.use(server, "get-structured-content", location="Chicago")).data
        link, _ = (await run.use(server, "get-resource-links", count=2)).sources
        assert (await run.use(server, "read_resource", uri=link.uri)).sources[0].uri == link.uri
        assert "demo://" in (await run.use(server, "list_resources")).text
        assert "Elm" in (await run.use(server, "trigger-elicitation-request")).text
    assert "name" in run.asked[0].output_schema["properties"]
