"""Which folders count as the host's open project, and what a run keeps of them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from roma_engine import ToolError
from roma_engine.text.strings import shorten
from roma_engine.values.spec import Spec
from roma_server.config.settings import Settings, home
from roma_server.contract.caller import Caller
from roma_server.service.inputs.copies import Origins
from roma_toolkits.project import Project, is_same, is_too_wide, repository_of

MOST_FOLDERS = 20  # Each is asked about with git, and named in prompts.
_LONGEST_NOTE = 1_500
_LONGEST_SUMMARY = 2_000
_RULE = "Its hidden and git-ignored files are not read."


def may_have_project(settings: Settings, caller: Caller) -> bool:
    """A roma-mcp that another one started has its folder by chance, and not because a user opened it."""
    return settings.host_roots and not settings.roots and caller.is_host and not caller.chain_depth


def with_project(caller: Caller, named: Sequence[Path], started_in: Path | None) -> Caller:
    """The caller, with the folders that its host `named`, or else the git project that we started in. This blocks."""
    if named:
        candidates = list(dict.fromkeys(named))
        origin = "The open project, which the host named."
    elif started_in and (top := repository_of(started_in)):
        candidates = [top]
        origin = "The open project: the git repository that this server was started in."
    else:
        note = (
            "No project is open: the host named no folder, and this server was not started in a git repository "
            "(one of the whole home folder does not count). Start the host in your project."
        )
        return replace(caller, project_note=note)

    folders = []
    notes = []
    for candidate in candidates[:MOST_FOLDERS]:
        if problem := _why_unusable(candidate):
            notes.append(f"{candidate} is not opened. {problem}")
        else:
            folders.append(candidate.resolve())
    if len(candidates) > MOST_FOLDERS:
        notes.append(f"Only the first {MOST_FOLDERS} of the host's {len(candidates):,} folders count.")
    if folders:
        notes.insert(0, f"{origin} {_RULE}")
    return replace(caller, project=tuple(dict.fromkeys(folders)), project_note=shorten(" ".join(notes), _LONGEST_NOTE))


def _why_unusable(candidate: Path) -> str:
    try:
        folder = candidate.resolve(strict=True)
    except (OSError, RuntimeError, ValueError):
        return "It is not on this machine."
    if not folder.is_dir():
        return "It is not a folder."
    if is_too_wide(folder):
        return "The home folder, those above it and a whole drive never are. Open a project's own folder."
    if any(is_same(place, home()) for place in (folder, *folder.parents)):
        return "ROMA_HOME holds keys and other runs."
    try:
        str(folder).encode()
        Project([folder], home()).check(folder)
    except UnicodeEncodeError:
        return "Its name is not UTF-8."
    except ToolError as error:
        return str(error)
    return ""


def explain_roots(settings: Settings, caller: Caller) -> str:
    """Why the caller can read the folders that it can, and no others."""
    if settings.roots:
        return "They are the setting `roots`, which takes the place of the host's open project."
    if not settings.host_roots:
        return "The setting `roots` is empty, and with host_roots = false the host's open project is not read."
    return caller.project_note or "The setting `roots` is empty. Only a host on stdio has an open project."


def record_in_spec(spec: Spec, settings: Settings, caller: Caller) -> None:
    """Give a new run its caller's project. On a cluster's machines the same paths are other folders. This blocks."""
    if settings.cluster:
        return
    spec.project = [str(folder) for folder in caller.project]
    if "files" in spec.toolkits and not spec.repository:
        project = Project(caller.project, home())
        summaries = [f"{folder}\n{project.summary(folder)}" for folder in caller.project]
        spec.project_summary = shorten("\n".join(summaries), _LONGEST_SUMMARY)


def for_rerun(spec: Spec, settings: Settings, caller: Caller) -> tuple[Caller, list[str]]:
    """Leave a rerun only those of the earlier run's folders that its own caller may read. This blocks.

    Returns the caller to read the run's files as, and warnings.
    """
    folders = [Path(name) for name in spec.project]
    copied_from = [Path(name) for name in Origins.model_validate(spec.origins).project]
    if caller.any_file and (copied_from or folders):
        # With the rights of a person at the command line, a refresh would take in the ignored files.
        return replace(caller, any_file=False, project=tuple(copied_from or folders)), []
    own = Project(caller.project, home())
    kept = [folder for folder in folders if own.opens(folder) or any(map(folder.is_relative_to, settings.roots))]
    lost = [str(folder) for folder in folders if folder not in kept]
    if not lost:
        return caller, []
    spec.project = [str(folder) for folder in kept]
    spec.project_summary = ""
    warning = (
        f"This run cannot read {', '.join(lost)}, which was the earlier run's project but is not open here. "
        "Rerun it from a host in that project, or at the command line."
    )
    return caller, [warning]
