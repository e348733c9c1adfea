"""Images that a provider would refuse never reach it."""

import json
import struct

import pytest

from roma_engine import Tool, ToolContext, Toolkit, ToolResult
from tests.engine.routes.standins.anthropic import Anthropic
from tests.engine.routes.standins.base import Say, serving
from tests.harness import inside


def png(width=10, padding=0):
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", width, 10) + bytes(padding)


def jpeg(height):
    comment = b"\xff\xfe" + struct.pack(">H", 12) + b"0123456789"
    return b"\xff\xd8" + comment + b"\xff\xc0" + struct.pack(">HBHH", 17, 8, height, 10) + bytes(10)


@pytest.fixture
def claude(home, tmp_path):
    with serving(Anthropic) as server:
        model = f'model = "anthropic/claude-sonnet-5-5"\napi_base = "{server.url}"\napi_key = "sk-stand-in-key"'
        roots = json.dumps([str(tmp_path)])
        (home / "roma.toml").write_text(f'verify = "off"\ntoolkits = []\nroots = {roots}\n[models.default]\n{model}')
        yield server
    assert server.refusals == []


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [("a.png", png(padding=9_000_000), "7.5 MB"), ("a.png", png(width=8001), "8000"), ("a.jpg", jpeg(9000), "8000")],
    ids=["bytes", "wide", "tall"],
)
async def test_a_given_image_over_a_limit_is_refused_before_the_call(claude, tmp_path, name, content, limit):
    (tmp_path / name).write_bytes(content)
    async with inside() as host:
        state = await host.solve(goal="Describe it.", files=[name], max_depth=0)
    assert (state["error"]["code"], claude.heard) == ("image_too_large", [])
    assert f"the limit is {limit}" in state["error"]["message"]


async def test_a_tools_image_may_be_too_large_or_replace_one_that_was_shown(claude):
    async def shoot(width: int, context: ToolContext) -> ToolResult:
        """Take a picture."""
        return ToolResult(text="taken", images=[await context.write("shot.png", png(width))])

    replies = [Say(calls=[("kit__shoot", {"width": width})]) for width in (10, 20, 9000)]
    claude.script = lambda heard: replies.pop(0) if replies else "done"
    async with inside(toolkits=[Toolkit("kit", "Tools.", [Tool.of(shoot)])]) as host:
        assert (await host.solve(goal="Look.", max_depth=0))["answer"] == "done"
    assert [heard.images for heard in claude.heard] == [0, 1, 1, 0]
    assert "shot.png is not shown: it has 9000 pixels a side, and the limit is 8000" in claude.heard[-1].text
