"""The media toolkit in real runs, through LiteLLM, against a stand-in for OpenAI's image and speech routes."""

import base64
import io
import json
import threading
import wave
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from roma_engine import Call, Reply, RomaError
from roma_server.config import settings
from tests.harness import inside
from tests.provider import plan

KEY = "sk-media-secret-123"
LINES = [{"voice": "alloy", "text": "Hello."}, {"voice": "nova", "text": "こんにちは"}]
MP3_FRAME = b"\xff\xfb\x90\x00" + bytes(32)


def picture(form="PNG"):
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), form)
    return file.getvalue()


def recording(text, form):
    if form == "mp3":
        return b"ID3\x04\x00\x00\x00\x00\x00\x03tag" + MP3_FRAME + b"Xing" + text.encode()
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 100, 0, "NONE", ""))
        sound.writeframes(text.encode("utf-16-le"))
    return file.getvalue()


class Studio(BaseHTTPRequestHandler):
    """`server.script(body)` may return a status and a JSON reply, in place of the usual one."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.orders.append(body)
        if scripted := self.server.script(body):
            self.send(*scripted)
        elif "prompt" in body:
            self.send(200, {"created": 1, "data": [{"b64_json": base64.b64encode(picture()).decode()}]})
        else:
            self.send(200, recording(body["input"], body["response_format"]))

    def do_GET(self):
        self.send(200, picture("JPEG"))

    def send(self, status, content):
        is_json = isinstance(content, dict)
        with suppress(OSError):
            self.send_response(status)
            self.send_header("content-type", "application/json" if is_json else "application/octet-stream")
            self.send_header("retry-after", "0")
            self.end_headers()
            self.wfile.write(json.dumps(content).encode() if is_json else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def studio(home):
    def configure(image='model = "openai/painter"\nusd_per_image = 0.25', speech='model = "openai/tts-1"', more=""):
        connection = f'api_base = "{server.url}"\napi_key = "{KEY}"'
        tables = f"[models.default]\n{connection}\n[models.image]\n{image}\n[models.speech]\n{speech}"
        (home / "roma.toml").write_text(f'verify = "off"\n{more}\n{tables}')

    with ThreadingHTTPServer(("127.0.0.1", 0), Studio) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.orders = []
        server.script = lambda body: None
        server.configure = configure
        server.file = lambda result, name: (home / "runs" / result["run_id"] / "files" / name).read_bytes()
        configure()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def drawing(name="a"):
    return {"id": name, "executors": ["media__image"], "arguments": {"path": f"{name}.png", "prompt": f"A fox {name}"}}


def speaking(path):
    return {"id": "talk", "executors": ["media__speech"], "arguments": {"path": path, "lines": LINES}}


async def solve(*subtasks):
    async with inside() as host:
        return await host.solve(goal="Make it", **plan(*subtasks, combine="concat"))


def refusal(status, message):
    return status, {"error": {"message": message}}


async def test_a_picture_and_a_talk_are_made_and_paid_for(studio):
    studio.configure(image='model = "openai/painter"\nusd_per_image = 0.25\noptions = { size = "512x512" }')
    result = await solve(drawing(), speaking("talk.wav"))
    assert result["status"] == "completed"
    assert {file["name"] for file in result["artifacts"]} == {"a.png", "talk.wav", "answer.md"}
    assert studio.file(result, "a.png") == picture()
    with wave.open(io.BytesIO(studio.file(result, "talk.wav"))) as sound:
        assert sound.readframes(1000).decode("utf-16-le") == "Hello." + "\0" * 30 + "こんにちは"
    assert [order["voice"] for order in studio.orders if "voice" in order] == ["alloy", "nova"]
    assert [order["size"] for order in studio.orders if "prompt" in order] == ["512x512"]
    assert result["usage"]["model_calls"] == 3
    assert result["usage"]["cost_usd"] == pytest.approx(0.25 + 11 * 15e-6, abs=1e-6)


async def test_mp3_lines_are_joined_without_their_own_tags(studio):
    result = await solve(speaking("talk.mp3"))
    assert studio.file(result, "talk.mp3") == b"".join(MP3_FRAME + bytes(4) + line["text"].encode() for line in LINES)


async def test_a_listed_model_costs_what_its_reply_counts(studio):
    studio.configure(image='model = "openai/gpt-image-1"')
    details = {"text_tokens": 10, "image_tokens": 0}
    usage = {"input_tokens": 10, "output_tokens": 1000, "total_tokens": 1010, "input_tokens_details": details}
    data = [{"b64_json": base64.b64encode(picture()).decode()}]
    studio.script = lambda body: (200, {"created": 1, "data": data, "usage": usage})
    result = await solve(drawing())
    assert result["usage"]["cost_usd"] == pytest.approx(10 * 5e-6 + 1000 * 4e-5, abs=1e-4)


async def test_pictures_drawn_together_keep_within_the_budget(studio):
    studio.configure(more="[limits]\nmax_cost_usd = 1")
    result = await solve(*map(drawing, "abcdef"))
    assert (len(studio.orders), result["usage"]["cost_usd"]) == (3, 0.75)
    assert [gap["code"] for gap in result["gaps"]] == ["max_cost_usd"] * 3


async def test_an_unknown_price_is_not_zero_and_tokens_still_bind(studio):
    studio.configure(image='model = "openai/painter"', more="[limits]\nmax_tokens = 20000")
    result = await solve(*map(drawing, "abc"))
    assert (len(studio.orders), result["usage"]["cost_usd"]) == (2, None)
    assert [gap["code"] for gap in result["gaps"]] == ["max_tokens"]


async def test_a_resume_pays_for_no_line_twice(studio):
    studio.script = lambda body: body["voice"] == "nova" and refusal(401, f"Incorrect API key {KEY}")
    async with inside() as host:
        stopped = await host.solve(goal="Make it", **plan(speaking("talk.wav"), combine="last"))
    assert stopped["status"] == "interrupted"
    assert KEY not in json.dumps(stopped)
    studio.script = lambda body: None
    async with inside() as host:
        result = await host.solve(run_id=stopped["run_id"])
    assert (result["status"], result["usage"]["model_calls"]) == ("completed", 2)
    assert [order["voice"] for order in studio.orders] == ["alloy", "nova", "nova"]


async def test_a_bad_key_stops_more_pictures_than_there_are_slots(studio):
    studio.configure(more="[limits]\nmax_concurrency = 2")
    studio.script = lambda body: refusal(401, "Incorrect API key")
    assert (await solve(*map(drawing, "abcde")))["status"] == "interrupted"
    assert len(studio.orders) <= 2


async def test_a_model_that_mends_one_line_pays_only_for_that(studio):
    studio.script = lambda body: body["voice"] == "nobody" and refusal(400, "No such voice")

    def script(call):
        if call.role != "executor" or "Wrote" in call.text:
            return None
        voice = "nova" if "Line 2" in call.text else "nobody"
        arguments = {"path": "talk.mp3", "lines": [LINES[0], LINES[1] | {"voice": voice}]}
        return Reply(calls=[Call(name="media__speech", arguments=arguments)])

    async with inside(script) as host:
        assert (await host.solve(goal="Record it"))["status"] == "completed"
    assert [order["voice"] for order in studio.orders] == ["alloy", "nobody", "nova"]


async def test_a_rate_limit_is_waited_out_and_a_linked_picture_keeps_its_format(studio):
    replies = [refusal(429, "Slow down"), (200, {"created": 1, "data": [{"url": f"{studio.url}/picture"}]})]
    studio.script = lambda body: replies.pop(0)
    result = await solve(drawing())
    assert studio.file(result, "a.jpg") == picture("JPEG")
    assert result["usage"]["cost_usd"] == 0.25


async def test_a_price_that_is_set_for_speech_replaces_the_listed_one(studio):
    studio.configure(speech='model = "openai/tts-1"\nusd_per_million_characters = 10_000')
    result = await solve(speaking("talk.wav"))
    assert result["usage"]["cost_usd"] == pytest.approx(11 * 0.01)


@pytest.mark.parametrize("fault", ["timeout", "no picture"])
async def test_a_request_that_may_be_billed_counts_and_is_not_repeated(studio, fault):
    ended = threading.Event()
    if fault == "timeout":
        studio.configure(image='model = "openai/painter"\nusd_per_image = 0.25\ntimeout_seconds = 0.5')
        studio.script = lambda body: ended.wait(30) and None
    else:
        studio.script = lambda body: (200, {"created": 1, "data": []})
    result = await solve(drawing())
    ended.set()
    assert (result["status"], result["usage"]["cost_usd"]) == ("failed", 0.25)
    assert len(studio.orders) <= 1


async def test_a_wrong_name_costs_nothing(studio):
    result = await solve(speaking("talk.ogg"), drawing() | {"arguments": {"path": "../a.png", "prompt": "A fox"}})
    assert (len(result["gaps"]) >= 2, studio.orders) == (True, [])


async def test_without_a_model_the_error_names_the_setting(home):
    (home / "roma.toml").write_text('toolkits = ["media"]')
    assert "[models.image]" in json.dumps(await solve(drawing()))


@pytest.mark.parametrize(
    ("table", "error"),
    [
        ("[models.image]\nusd_per_image = 1", "needs a model"),
        ('[models.speech]\nmodel = "openai/x"\ntemperature = 1', "no use for temperature"),
        ("[models.default]\nusd_per_image = 1", "no use for usd_per_image"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(home, table, error):
    (home / "roma.toml").write_text(table)
    with pytest.raises(RomaError, match=error):
        settings.load()


async def test_the_comic_recipe(studio):
    def script(call):
        if "script" in call.task:
            return [{"number": number, "picture": f"Fox {number}", "caption": "Hi"} for number in (1, 2)]
        if call.tool_outputs:
            return "comic.html"
        arguments = {"path": "comic.html", "markdown": "# Fox\n\n![Hi](panel-1.png)\n\n![Hi](panel-2.png)"}
        assert "panel-2.png" in call.text
        return Reply(calls=[Call(name="report__document", arguments=arguments)])

    async with inside(script) as host:
        result = await host.solve(recipe="comic", parameters={"story": "A fox", "panels": 2, "style": "woodcut"})
    assert result["status"] == "completed"
    assert sorted(order["prompt"][-14:] for order in studio.orders) == ["woodcut. Fox 1", "woodcut. Fox 2"]
    assert studio.file(result, "comic.html").count(b"data:image/png") == 2


async def test_the_podcast_recipe(studio):
    async with inside(lambda call: [{"number": 1, "lines": LINES}] if "lively" in call.task else None) as host:
        result = await host.solve(recipe="podcast", parameters={"topic": "Tides"})
    assert result["status"] == "completed"
    assert studio.file(result, "episode-1.mp3").endswith("こんにちは".encode())
