"""A run's copies of its input files: naming them, making them, and comparing them with the originals."""

import os
from collections import Counter
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import file_digest
from pathlib import Path, PurePath, PurePosixPath

from anyio import to_thread
from pydantic import BaseModel

from roma_engine import Model, RomaError
from roma_engine.models.protocol import Host
from roma_engine.roles.request import is_image
from roma_engine.storage.records import Step
from roma_engine.storage.workspace import Workspace
from roma_engine.values.spec import Spec
from roma_server.contract.caller import Caller
from roma_server.service.inputs import uploads
from roma_server.service.inputs.input_files import LARGEST_FILE, Found, Missing, locate, some_of

MOST_FILES = 100_000
MOST_BYTES = 5_000_000_000
_BYTES_AT_ONCE = 32_000_000  # How much is held in memory on its way to the workspace.


class Origins(BaseModel):
    """What `Spec.origins` holds."""

    labels: dict[str, str] = {}
    """For the address of each entry of `files`, what the workspace calls its lone file or its folder."""
    names: list[str] = []
    """The entries of `files`, as a saved recipe must give them for the copies to have the same names."""
    inherited: list[str] = []
    """The files that came with `from_run` or were uploaded, which a refresh leaves alone."""
    project: list[str] = []
    """The host's open folders, if it was those that allowed the files."""
    skips: list[str] = []


@dataclass
class Selection:
    """The files to copy, by their names in the workspace."""

    origins: Origins
    paths: dict[str, Path] = field(default_factory=dict)
    lone: set[Path] = field(default_factory=set)
    """Those that the caller named one by one."""
    unread: list[str] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        if not self.unread:
            return self.origins.skips
        return [f"Left out of this run, as they cannot be read: {some_of(self.unread)}.", *self.origins.skips]

    def give_up(self, name: str, reason: str | None) -> None:
        """One file of a folder must not cost the job. A file that was asked for by name must be there."""
        path = self.paths.pop(name)
        if path in self.lone:
            raise RomaError(f"Cannot read {path}: {reason}.")
        self.unread.append(f"{name} ({reason})")


def select(names: Sequence[str], roots: Sequence[Path], caller: Caller, inherited: Collection[str]) -> Selection:
    """What a new run's `files` stand for. This blocks."""
    found = {name: locate(name, roots, caller) for name in names}
    labels = _labels(found)
    origins = Origins(inherited=list(inherited), project=[str(folder) for folder in caller.project])
    origins.labels = {str(entry.address): labels[entry.base] for entry in found.values()}
    selection = _selection(list(found.values()), origins)
    uploaded: set[Path] = set()
    for name, entry in found.items():
        if name.startswith(uploads.SCHEME):
            uploaded.update(entry.files)
            origins.labels.pop(str(entry.address), None)  # It will be gone, so nothing may look for it again.
        else:
            origins.names.append(str(entry.address) if _label_length(name, entry) == 1 else name)
    origins.inherited += [name for name, path in selection.paths.items() if path in uploaded]
    return selection


def select_again(earlier: Origins, roots: Sequence[Path], caller: Caller) -> Selection:
    """What an earlier run's `files` stand for now, under this caller's rights. This blocks."""
    origins = earlier.model_copy(update={"skips": []})
    found = []
    for address in earlier.labels:
        try:
            found.append(locate(address, roots, caller))
        except Missing as missing:
            origins.skips.append(str(missing))
    if not found:
        raise RomaError(f"None of that run's files is there any more. {origins.skips[0]}")
    return _selection(found, origins)


def _labels(found: Mapping[str, Found]) -> dict[Path, str]:
    """A relative folder keeps its path, and anything else its last name. Two that clash take in the folders above."""
    lengths = {entry.base: _label_length(name, entry) for name, entry in found.items()}
    while True:
        labels = {base: "/".join(base.parts[max(len(base.parts) - length, 1) :]) for base, length in lengths.items()}
        uses = Counter(label.casefold() for label in labels.values())
        clashing = [base for base, label in labels.items() if uses[label.casefold()] > 1]
        growing = [base for base in clashing if lengths[base] < len(base.parts)]
        if not growing:
            return labels
        for base in growing:
            lengths[base] += 1


def _label_length(name: str, entry: Found) -> int:
    """How many of the last parts of its path name an entry."""
    given = PurePath(name)
    is_plainly_relative = not (given.is_absolute() or name.startswith(("~", "file://")) or ".." in given.parts)
    if entry.is_lone_file or not is_plainly_relative:
        return 1
    glob_parts = len(entry.address.resolve().parts) - len(entry.base.parts)
    if name.startswith(uploads.SCHEME):
        return len(given.parts) - glob_parts - 1  # The upload's own id names nothing.
    return len(given.parts) - glob_parts


def _selection(found: Sequence[Found], origins: Origins) -> Selection:
    selection = Selection(origins, lone={entry.base for entry in found if entry.is_lone_file})
    taken = set(origins.inherited)
    seen = set()
    for entry in sorted(found, key=lambda entry: entry.is_lone_file):  # A file in a named folder stays in it.
        origins.skips += entry.skips
        for path in entry.files:
            if path not in seen:
                seen.add(path)
                name = _free_name(_name_of(path, entry, origins.labels[str(entry.address)]), taken)
                taken.add(name)
                selection.paths[name] = path
    _check_size(selection)
    return selection


def _name_of(path: Path, entry: Found, label: str) -> str:
    if entry.is_lone_file:
        name = label
    else:
        below = path.parts[len(entry.base.parts) :]
        if path.parts[: len(entry.base.parts)] != entry.base.parts:  # A link led to another folder.
            below = (path.name,)
        name = "/".join(filter(None, (label, *below)))
    return os.fsencode(name).decode(errors="replace")  # Bytes that are not UTF-8 could not be stored.


def _free_name(wanted: str, taken: Container[str]) -> str:
    """report.pdf, or else report-2.pdf, and so on."""
    name = wanted
    number = 1
    while name in taken:
        number += 1
        path = PurePosixPath(wanted)
        name = str(path.with_stem(f"{path.stem}-{number}"))
    return name


def _check_size(selection: Selection) -> None:
    remedy = "Name a smaller folder, or use a glob."
    if len(selection.paths) > MOST_FILES:
        raise RomaError(f"files names {len(selection.paths):,} files, and the limit is {MOST_FILES:,}. {remedy}")
    total = 0
    for name, path in list(selection.paths.items()):
        try:
            size = path.stat().st_size
        except OSError as error:
            selection.give_up(name, error.strerror)
            continue
        if size > LARGEST_FILE:
            selection.give_up(name, f"over {LARGEST_FILE // 10**6} MB")
        else:
            total += size
    if total > MOST_BYTES:
        raise RomaError(f"files names {total / 10**9:.1f} GB, and the limit is {MOST_BYTES // 10**9} GB. {remedy}")


async def check_images(selection: Selection, executor: Model | Host) -> None:
    images = sorted(path.name for path in selection.lone if is_image(path.name))
    if images and not (await executor.traits()).vision:
        raise RomaError(
            f"{images[0]} is an image, and the executor's model, {executor.name}, cannot see images. Describe it "
            "in context, or choose a model that can; if this one can, set vision = true under [models] in roma.toml."
        )


async def copy_in(selection: Selection, names: Sequence[str], workspace: Workspace, step: Step) -> None:
    """Copy these of the selected files into a new run's workspace, as written by `step`."""
    remaining = iter(names)
    while contents := await to_thread.run_sync(_read_some, selection, remaining):
        await workspace.write_inputs(step, contents)


def _read_some(selection: Selection, names: Iterator[str]) -> dict[str, bytes]:
    contents = {}
    size = 0
    for name in names:
        try:
            contents[name] = selection.paths[name].read_bytes()
        except OSError as error:
            selection.give_up(name, error.strerror)
            continue
        size += len(contents[name])
        if size > _BYTES_AT_ONCE:
            break
    return contents


def changed_names(selection: Selection, copies: Mapping[str, str | None]) -> list[str]:
    """The files that were changed, added or removed since these copies were made. This blocks."""
    changed = []
    for name, path in list(selection.paths.items()):
        try:
            with path.open("rb") as file:
                if file_digest(file, "sha256").hexdigest() != copies.get(name):
                    changed.append(name)
        except OSError as error:
            selection.give_up(name, error.strerror)
    present = {*selection.paths, *selection.origins.inherited}
    return changed + [name for name in copies if name not in present]


async def record_in_spec(spec: Spec, selection: Selection, workspace: Workspace, listed: Sequence[str]) -> None:
    """`listed` are the inherited files that prompts name."""
    from roma_toolkits.files.inventory import describe  # Here, since it loads the document readers.

    # Every executor is shown the images in `spec.files`, so one that came in a folder is only in the workspace.
    own = [name for name, path in selection.paths.items() if path in selection.lone or not is_image(name)]
    spec.files = [*listed, *own]
    spec.inventory = await describe({name: workspace.folder / name for name in listed} | selection.paths)
    spec.origins = selection.origins.model_copy(update={"skips": selection.warnings}).model_dump()
