"""OAuth for HTTP servers. Only `roma-mcp login` involves a person; a run uses and refreshes what that stored."""

import sqlite3
from collections.abc import Callable

import httpx2
from mcp.client.oauth import (
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    PreRegistrationRequiredError,
    UserAuth,
    authorize_in_browser,
)

from roma_engine import RomaError
from roma_toolkits.mcp_client.config import Entry


def stored_login(entry: Entry, *, interactive: bool = False) -> UserAuth:
    """Tokens are kept by the server's address, in a file that only this user can read and that processes share."""
    store = FileOAuthStore(entry.home / "logins", encryption_key=None)
    app = OAuthApp("roma-mcp", store=store, authorization_handler=authorize_in_browser if interactive else None)
    return app.auth(entry.launch.url, user_id="local")


async def authorize(entry: Entry, show: Callable[[str], None]) -> None:
    if not entry.launch.url:
        raise RomaError(f'The server {entry.name!r} is a local command and has no login. Put its keys in its "env".')
    if entry.has_credentials:
        raise RomaError(f"The server {entry.name!r} has credentials in mcp.json. Remove them to log in instead.")

    async def open_url(url: str) -> None:
        show(f"To log in to {entry.name}, open this address in a browser on this machine: {url}")

    try:
        await authorize_in_browser(stored_login(entry, interactive=True), open_url=open_url)
    except PreRegistrationRequiredError:
        raise RomaError(
            f"The server {entry.name!r} does not let new clients register. Get a token from its operator, and add "
            '"headers": {"Authorization": "Bearer ${TOKEN}"} to its entry in mcp.json.'
        ) from None
    except (OAuthError, httpx2.HTTPError, httpx2.InvalidURL, sqlite3.Error, OSError, ValueError) as error:
        raise RomaError(
            entry.redact(f"Could not log in to {entry.name!r}: {error}. Check its url and retry.")
        ) from None
