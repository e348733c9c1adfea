"""The page as one document, since an MCP App is a single resource and may load nothing."""

import re
from base64 import b64encode
from functools import cache
from hashlib import sha256
from pathlib import Path

FOLDER = Path(__file__).parent
_IMPORT = re.compile(r'^import \{[^}]*\} from "(\.[\w./-]+\.js)";\n', re.MULTILINE)


@cache
def _script() -> str:
    """The modules in one scope, each after those that it imports. So their top-level names must all differ."""
    sources: dict[Path, str] = {}

    def add(path: Path) -> None:
        source = path.read_text("utf-8")
        for name in _IMPORT.findall(source):
            imported = (path.parent / name).resolve()
            if imported not in sources:
                add(imported)
        sources[path] = re.sub(r"(?m)^export ", "", _IMPORT.sub("", source))

    add(FOLDER / "scripts" / "main.js")
    return "\n".join(sources.values())


@cache
def _style() -> str:
    return "\n".join(path.read_text("utf-8") for path in sorted((FOLDER / "styles").glob("*.css")))


@cache
def html(*, in_host: bool = False) -> str:
    parts = {"face": "app" if in_host else "web", "style": _style(), "script": _script()}
    template = (FOLDER / "index.html").read_text("utf-8")
    return re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], template)


def _digest(text: str) -> str:
    return b64encode(sha256(text.encode()).digest()).decode()


@cache
def headers() -> dict[str, str]:
    """Only our own script and style apply, no text can become markup, and no other page can frame the buttons."""
    script = _digest(_script())
    style = _digest(_style())
    return {
        "Content-Security-Policy": f"default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; "
        "connect-src 'self'; img-src data:; media-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
        "Referrer-Policy": "no-referrer",
        "X-Content-Type-Options": "nosniff",
        "Cross-Origin-Opener-Policy": "same-origin",
        "Cache-Control": "no-cache",
    }
