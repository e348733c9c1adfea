"""Finding out what is wrong with a set-up."""

from dataclasses import asdict

import anyio
import typer

from roma_server.cli.commands import AsJson, app
from roma_server.terminal import say, say_json


@app.command(rich_help_panel="Set up")
def doctor(as_json: AsJson = False) -> None:
    """Check the settings, database, models, toolkits and servers, and say how to mend what fails."""
    from roma_server.cli.doctor import examine

    checks = anyio.run(examine)
    failed = sum(check.status == "failed" for check in checks)
    if as_json:
        say_json({"ok": not failed, "checks": [asdict(check) for check in checks]})
    else:
        for check in checks:
            status = "FAILED" if check.status == "failed" else check.status
            say(f"{status:<8}{check.name}: {check.detail}".replace("\n", "\n" + " " * 10))
        say(f"\n{failed} of {len(checks)} checks failed." if failed else "\nAll is well.")
    raise typer.Exit(1 if failed else 0)
