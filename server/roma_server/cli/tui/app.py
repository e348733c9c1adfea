"""The application, which opens on the list of runs or on one run."""

from typing import ClassVar

from rich.text import Text
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import DataTable, Footer, Static

from roma_engine import RomaError
from roma_server.cli.tui import labels
from roma_server.cli.tui.run_screen import RunScreen
from roma_server.contract.caller import Caller
from roma_server.service.runs import Runs

MOST_RUNS = 100
RELOAD_SECONDS = 1


class RunsScreen(Screen[None]):
    def __init__(self, runs: Runs) -> None:
        super().__init__()
        self._runs = runs
        self._rows: dict[str, list[Text]] = {}

    def compose(self) -> ComposeResult:
        yield Static(id="summary")
        yield DataTable[Text](cursor_type="row")
        yield Footer()

    async def on_mount(self) -> None:
        self.query_one(DataTable).add_columns("Run", "Started", "Status", "Nodes", "Cost", "Goal")
        self.set_interval(RELOAD_SECONDS, self._reload)
        await self._reload()

    async def _reload(self) -> None:
        if self._rows and not self.is_current:
            return
        heading = self.query_one("#summary", Static)
        rows = {}
        try:
            for run in await self._runs.recent(Caller(), MOST_RUNS):
                rows[run.id] = labels.row(run, await self._runs.summary(run))
        except RomaError as error:
            heading.update(labels.plain(str(error), "red"))
            return
        heading.update("Runs, newest first. Enter opens one." if rows else "There are no runs yet.")
        if rows != self._rows:
            self._show_rows(rows)

    def _show_rows(self, rows: dict[str, list[Text]]) -> None:
        """The cursor stays on its run when others come or go."""
        table = self.query_one(DataTable)
        selected = list(self._rows)[table.cursor_row] if self._rows else None
        self._rows = rows
        table.clear()
        for run_id, cells in rows.items():
            table.add_row(*cells, key=run_id)
        table.move_cursor(row=list(rows).index(selected) if selected in rows else 0)

    def on_data_table_row_selected(self, event: DataTable.RowSelected) -> None:
        self.app.push_screen(RunScreen(self._runs, str(event.row_key.value)))


class WatchApp(App[None]):
    TITLE = "roma-mcp"
    CSS_PATH = "watch.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [Binding("q", "quit", "Quit")]

    def __init__(self, runs: Runs, run_id: str | None = None) -> None:
        super().__init__()
        self._runs = runs
        self._run_id = run_id

    def on_mount(self) -> None:
        self.push_screen(RunsScreen(self._runs))
        if self._run_id:
            self.push_screen(RunScreen(self._runs, self._run_id))
