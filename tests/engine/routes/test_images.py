"""An image that is over a provider's limits never reaches it as it is."""

import base64
import json
import random
from io import BytesIO

import pytest
from PIL import Image

from tests.engine.routes.standins.anthropic import Anthropic
from tests.engine.routes.standins.base import serving
from tests.harness import inside


@pytest.fixture
def claude(home, tmp_path):
    with serving(Anthropic) as server:
        model = f'model = "anthropic/claude-sonnet-5-5"\napi_base = "{server.url}"\napi_key = "sk-stand-in-key"'
        roots = json.dumps([str(tmp_path)])
        (home / "roma.toml").write_text(f'verify = "off"\ntoolkits = []\nroots = {roots}\n[models.default]\n{model}')
        yield server
    assert server.refusals == []


async def describe(name):
    async with inside() as host:
        result = await host.solve(goal="Describe it.", files=[name], max_depth=0, wait_seconds=120)
        return result, json.dumps(await host.pages(run_id=result["run_id"], node_id="0"))


def sent(server):
    [block] = [block for block in server.heard[0].body["messages"][0]["content"] if block["type"] == "image"]
    return base64.b64decode(block["source"]["data"])


async def test_an_image_within_the_limits_is_sent_as_it_is(claude, tmp_path):
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.png")
    await describe("a.png")
    assert sent(claude) == (tmp_path / "a.png").read_bytes()


async def test_a_heavy_image_is_scaled_down_and_the_trace_says_so(claude, tmp_path):
    noise = Image.frombytes("RGB", (2000, 1500), random.Random(1).randbytes(9_000_000))
    noise.save(tmp_path / "a.png", compress_level=0)
    result, trace = await describe("a.png")
    assert result["error"] is None
    assert len(sent(claude)) < 7_500_000
    assert "a.png is over the provider's limits" in trace


async def test_a_long_image_keeps_its_shape_and_what_was_transparent_is_white(claude, tmp_path):
    Image.new("RGBA", (100, 16_000)).save(tmp_path / "a.png")
    await describe("a.png")
    image = Image.open(BytesIO(sent(claude)))
    assert (image.size, image.getpixel((0, 0))) == ((50, 8000), (255, 255, 255))


async def test_an_image_that_cannot_be_scaled_is_refused_before_the_call(claude, tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(9_000_000))
    result, _ = await describe("a.png")
    assert (result["error"]["code"], claude.heard) == ("image_too_large", [])
    assert "7.5 MB" in result["error"]["message"]
