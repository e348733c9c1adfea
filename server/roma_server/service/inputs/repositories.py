"""The repository that a caller names: whether they may have it changed, and the run's snapshot of it."""

from functools import partial
from pathlib import Path

from anyio import to_thread

from roma_engine import RomaError
from roma_engine.storage.workspace import Workspace
from roma_engine.values.patches import Snapshot
from roma_server.config.settings import Settings, home
from roma_server.contract import arguments
from roma_server.contract.caller import Caller
from roma_server.service.inputs import input_files
from roma_server.wiring.services import repository_store


async def snapshot_for(
    given: arguments.Plan, settings: Settings, caller: Caller, workspace: Workspace
) -> Snapshot | None:
    check = (given.check or "").strip()
    if not given.repository:
        if check:
            raise RomaError("check is the command that a change to a repository must pass. Give repository too.")
        return None
    from roma_toolkits.repo.git.snapshot import take_snapshot

    folder = _locate(given.repository, settings, caller)
    # Where only the open project allows the folder, its rule holds here too.
    with_hidden = not caller.project or any(map(folder.is_relative_to, settings.repositories))
    store = repository_store(workspace)
    take = partial(take_snapshot, folder, store, check=check or None, home=home().resolve(), with_hidden=with_hidden)
    return await to_thread.run_sync(take)


async def share_with_rerun(
    snapshot: Snapshot, settings: Settings, caller: Caller, original: Workspace, workspace: Workspace
) -> None:
    """A rerun keeps the finished patches, so it must keep the tree that they were made for."""
    from roma_toolkits.repo.git.snapshot import share_snapshot

    _locate(snapshot.folder, settings, caller)
    await to_thread.run_sync(share_snapshot, repository_store(original), repository_store(workspace))


def _locate(name: str, settings: Settings, caller: Caller) -> Path:
    if settings.cluster:
        raise RomaError("A repository is on one machine, so a cluster cannot change it. Run roma-mcp on that machine.")
    if caller.on_shared_server and not settings.repositories:
        raise RomaError(
            "This server is shared, and a run with a repository would write files and run commands on it. "
            'To allow that, the operator lists the folders in roma.toml, as repositories = ["/path/to/repository"].'
        )
    if not caller.on_shared_server:
        return input_files.locate_folder(name, [*settings.roots, *settings.repositories], caller)
    try:
        return input_files.locate_folder(name, settings.repositories, caller)
    except RomaError:
        listed = ", ".join(map(str, settings.repositories))
        raise RomaError(f"{name} is not a folder among the operator's `repositories`, which are: {listed}.") from None
