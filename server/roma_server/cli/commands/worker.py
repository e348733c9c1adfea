"""Working for a cluster."""

from roma_server.cli.commands import app


@app.command(rich_help_panel="Team")
def worker() -> None:
    """Take runs and leaves from the cluster's queues. SIGTERM lets calls in flight finish; a second one does not."""
    import anyio

    from roma_engine import RomaError
    from roma_server.app import open_runs
    from roma_server.config import settings

    current = settings.load()
    if not current.cluster:
        raise RomaError("A worker needs cluster = true and a database_url, in roma.toml or as ROMA_ variables.")

    async def work() -> None:
        async with open_runs() as runs:
            from roma_server.cluster.worker import serve_queues

            await serve_queues(current, runs.wiring)

    anyio.run(work)
