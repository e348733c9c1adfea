"""The `media` toolkit: pictures and speech from the run's image and speech models."""

import io
import re
import wave
from pathlib import PurePosixPath
from typing import Annotated

from anyio.to_thread import run_sync
from pydantic import Field, StringConstraints

from roma_engine import Strict, Tool, ToolContext, ToolError, Toolkit, ToolkitConfig
from roma_toolkits.paths import writable_as

MAX_PROMPT_CHARACTERS = 32_000
MAX_LINE_CHARACTERS = 4_000  # OpenAI takes 4,096 in one request.
MAX_SPEECH_CHARACTERS = 100_000  # About two hours.
MAX_LINES = 1_000
PAUSE_SECONDS = 0.3  # Between the lines of a WAV file.

_IMAGE_SIGNATURES = {".png": b"\x89PNG", ".jpg": b"\xff\xd8\xff", ".jpeg": b"\xff\xd8\xff", ".webp": b"RIFF"}
_ID3_HEADER = re.compile(rb"ID3[\x02-\x04]\x00.([\x00-\x7f]{4})", re.DOTALL)
_LENGTH_TAG = re.compile(rb"\A(\xff.{3}\x00{9,32})(?:Xing|Info)", re.DOTALL)

Prompt = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_PROMPT_CHARACTERS)]


class Options(Strict):
    """It has none. Its models are [models.image] and [models.speech]."""


class Line(Strict):
    voice: Annotated[str, StringConstraints(min_length=1, max_length=200)]
    text: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MAX_LINE_CHARACTERS)]


def toolkit(config: ToolkitConfig) -> Toolkit:
    Options.model_validate(config.options)
    tools = [Tool.of(tool, effects="workspace", kinds=("write", "code")) for tool in (image, speech)]
    return Toolkit("media", "Draw pictures and record speech. Each costs money.", tools)


async def image(path: str, prompt: Prompt, context: ToolContext) -> str:
    """Draw a picture as a .png file. The artist sees only `prompt`, so describe the style and everyone in it."""
    file = await run_sync(writable_as, context.folder, path, list(_IMAGE_SIGNATURES))
    content = await context.generate("image", prompt)
    suffixes = [suffix for suffix, signature in _IMAGE_SIGNATURES.items() if content.startswith(signature)]
    if not suffixes:
        raise ToolError("The provider sent something other than a PNG, JPEG or WebP image.")
    if file.suffix in suffixes:
        return await _save(context, file.name, content)
    saved = await _save(context, str(PurePosixPath(file.name).with_suffix(suffixes[0])), content)
    return f"{saved} The name's ending follows the format that the provider sent."


async def speech(
    path: str, lines: Annotated[list[Line], Field(min_length=1, max_length=MAX_LINES)], context: ToolContext
) -> str:
    """Speak the lines in turn, into one .mp3 or .wav file. A voice is one of the provider's, such as alloy or nova."""
    file = await run_sync(writable_as, context.folder, path, [".mp3", ".wav"])
    if sum(len(line.text) for line in lines) > MAX_SPEECH_CHARACTERS:
        raise ToolError(f"One file can have {MAX_SPEECH_CHARACTERS:,} characters of speech. Split it.")
    form = file.suffix.removeprefix(".")
    sounds = []
    for number, line in enumerate(lines, 1):
        try:
            sound = await context.generate("speech", line.text, voice=line.voice, form=form)
            _check_sound(sound, form)
        except ToolError as error:
            raise ToolError(f"Line {number}: {error}\nThe lines before it will not be paid for again.") from None
        sounds.append(sound)
    join = _join_wav if form == "wav" else _join_mp3
    return await _save(context, file.name, await run_sync(join, sounds))


async def _save(context: ToolContext, name: str, content: bytes) -> str:
    return f"Wrote {await context.write(name, content)} ({len(content):,} bytes)."


def _check_sound(sound: bytes, form: str) -> None:
    """Some providers send their own format, whichever is asked for."""
    if sound.lstrip().startswith((b"{", b"<")):
        raise ToolError("The provider sent text in place of sound.")
    if sound.startswith(b"RIFF") != (form == "wav"):
        other = "mp3" if form == "wav" else "wav"
        raise ToolError(f"The provider did not send {form}. End the name with .{other}.")


def _join_wav(sounds: list[bytes]) -> bytes:
    formats = set()
    recordings = []
    for sound in sounds:
        with wave.open(io.BytesIO(sound)) as part:
            formats.add((part.getnchannels(), part.getsampwidth(), part.getframerate()))
            recordings.append(part.readframes(part.getnframes()))
    if len(formats) > 1:
        raise ToolError("These voices are recorded at different rates, and cannot share a file. Choose others.")
    [(channels, width, rate)] = formats
    silence = b"\x80" if width == 1 else bytes(width)  # Samples of one byte have no sign.
    pause = silence * channels * int(rate * PAUSE_SECONDS)

    file = io.BytesIO()
    with wave.open(file, "wb") as whole:
        whole.setnchannels(channels)
        whole.setsampwidth(width)
        whole.setframerate(rate)
        whole.writeframes(pause.join(recordings))
    return file.getvalue()


def _join_mp3(sounds: list[bytes]) -> bytes:
    """MP3 frames can follow one another. But each part's tags go, or a player takes its length for the whole's."""
    if len(sounds) == 1:
        return sounds[0]
    return b"".join(_LENGTH_TAG.sub(rb"\1" + bytes(4), _without_id3(sound)) for sound in sounds)


def _without_id3(sound: bytes) -> bytes:
    header = _ID3_HEADER.match(sound)
    if not header:
        return sound
    size = 0
    for byte in header[1]:  # Seven bits of each count.
        size = size * 128 + byte
    return sound[header.end() + size :]
