"""The files that a caller names in `files`: which may be read, and copying them into a new run."""

from collections.abc import Container, Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from anyio import to_thread

from roma_engine import Model, RomaError
from roma_engine.models.protocol import Host
from roma_engine.roles.request import is_image
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import Workspace
from roma_server.config.settings import home
from roma_server.contract.caller import Caller

LARGEST_FILE = 200_000_000  # Bytes.


def exposes_runs(root: Path) -> bool:
    """Whether toolkits would reach other runs through this root. They skip ROMA_HOME only in a root above it."""
    return root == home() or root.is_relative_to((home() / "runs").resolve())


def check_roots(roots: Sequence[Path], caller: Caller) -> None:
    if not caller.admin and any(map(exposes_runs, roots)):
        raise RomaError(
            "This server's roots name ROMA_HOME or its runs folder, which hold everyone's runs, so only an admin may "
            "start one. The operator must take that folder out of roots in roma.toml."
        )


def locate(name: str, roots: Sequence[Path], caller: Caller) -> Path:
    """The real path of a file that the caller may read. A link is judged by where it leads.

    A person at the command line (`any_file`) may name any file, even in ROMA_HOME, since they can open it anyway.
    """
    try:
        candidates = _candidates(name, roots, caller)
        allowed = [path for path in candidates if caller.any_file or _is_readable(path, roots)]
        files = [path for path in allowed if path.is_file()]
    except (OSError, RuntimeError, ValueError) as error:
        raise RomaError(f"Cannot read {name}: {error}.") from error
    if not allowed:
        raise _refusal(name, candidates, roots)
    if not files:
        raise RomaError(f"{name} is not a file. Check the path, and name files one by one.")
    if files[0].stat().st_size > LARGEST_FILE:
        raise RomaError(f"{name} is over {LARGEST_FILE // 10**6} MB. Give a smaller file, or a part of it.")
    return files[0]


def _candidates(name: str, roots: Sequence[Path], caller: Caller) -> list[Path]:
    """What the name may mean. A relative one is tried in each root, or at the command line in the current folder."""
    if name.startswith("file://"):
        name = url2pathname(urlsplit(name).path)
    path = Path(name).expanduser()
    if caller.any_file or path.is_absolute():
        return [path.resolve()]
    return [(root / path).resolve() for root in roots]


def _is_readable(path: Path, roots: Sequence[Path]) -> bool:
    from roma_toolkits.paths import is_readable  # Here, since it loads the document readers, and a start must be quick.

    return _is_in_a_root(path, roots) and is_readable(_with_home_as_configured(path), roots, home())


def _is_in_a_root(path: Path, roots: Sequence[Path]) -> bool:
    return any(path.is_relative_to(root) for root in roots)


def _with_home_as_configured(path: Path) -> Path:
    """Some file systems take a name in any case, so another spelling of ROMA_HOME must not pass for another folder."""
    configured = home().resolve()
    for folder in path.parents:
        if folder.exists() and configured.exists() and folder.samefile(configured):
            return configured / path.relative_to(folder)
    return path


def _refusal(name: str, candidates: Sequence[Path], roots: Sequence[Path]) -> RomaError:
    if any(_is_in_a_root(path, roots) for path in candidates):
        return RomaError(
            f"{name} is outside the folders that may be read: it is in ROMA_HOME, which holds keys and other runs. "
            "To build on a run's files, use from_run. Otherwise copy the file to another folder in roots."
        )
    listed = ", ".join(map(str, roots)) or "none are set"
    return RomaError(
        f"{name} is outside the folders that may be read ({listed}). "
        'To allow it, add its folder to roots in roma.toml, as roots = ["/path/to/folder"].'
    )


async def check_images(paths: Sequence[Path], executor: Model | Host) -> None:
    images = [path for path in paths if is_image(path.name)]
    if images and not (await executor.traits()).vision:
        raise RomaError(
            f"{images[0].name} is an image, and the executor's model, {executor.name}, cannot see images. Describe it "
            "in context, or choose a model that can; if this one can, set vision = true under [models] in roma.toml."
        )


async def copy_in(paths: Sequence[Path], workspace: Workspace, step: Step) -> None:
    """Copy each file into the workspace once, as written by `step`."""
    for path in dict.fromkeys(paths):
        try:
            content = await to_thread.run_sync(path.read_bytes)
        except OSError as error:
            raise RomaError(f"Cannot read {path}: {error.strerror}.") from error
        await workspace.write(step, _free_name(path, step.files), content)


def _free_name(path: Path, taken: Container[str]) -> str:
    """report.pdf, or else report-2.pdf, and so on."""
    name = path.name
    number = 1
    while name in taken:
        number += 1
        name = f"{path.stem}-{number}{path.suffix}"
    return name
