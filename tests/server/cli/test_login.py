"""`roma-mcp login`, against a scripted authorization server."""

import anyio
import httpx2
from anyio.streams.buffered import BufferedByteReceiveStream

from tests.harness import COMMAND, cli, environment, inside
from tests.provider import splitting
from tests.toolkits.scripted.oauth import Issuer, protected_app
from tests.toolkits.scripted.support import address, direct, listener, serving, set_up


async def test_opening_the_shown_address_lets_runs_use_the_server(home):
    sock = listener()
    set_up(home, notes={"url": f"{address(sock)}/mcp"})
    async with serving(protected_app(Issuer(), address(sock)), sock):
        async with await anyio.open_process([*COMMAND, "login", "notes"], env=environment(home)) as process:
            shown = await BufferedByteReceiveStream(process.stderr).receive_until(b"\n", 10_000)
            url = shown.decode().split()[-1]
            async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
                await browser.get(url)
            told = b"".join([chunk async for chunk in process.stdout])
        assert (process.returncode, told.decode().strip()) == (0, "Logged in to notes.")

        async with inside(splitting("echo", direct("a", "notes__echo", text="let in"), combine="last")) as host:
            result = await host.solve(goal="echo")
        assert (result["status"], result["answer"]) == ("completed", "let in")


def test_a_server_that_is_not_listed_is_refused_with_those_that_are(home):
    (home / "mcp.json").write_text('{"mcpServers": {"git": {"command": "x"}}}')
    ran = cli(home, "login", "notes")
    assert ran.returncode == 1 and "no server 'notes' (it has: git)" in ran.stderr
