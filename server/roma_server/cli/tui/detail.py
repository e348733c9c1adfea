"""A node's result, and its steps, each of which opens to show its inputs and output."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Collapsible, Static

from roma_engine import RomaError
from roma_engine.values.spec import ROOT
from roma_server.cli.tui import labels
from roma_server.service.replies import traces
from roma_server.service.runs import Runs

PAGES_AT_ONCE = 5


class Detail(VerticalScroll):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("m", "more", "More")]

    def __init__(self, runs: Runs, run_id: str) -> None:
        super().__init__()
        self._runs = runs
        self._run_id = run_id
        self.node_id = ROOT
        self._page_limit = PAGES_AT_ONCE
        self._pages: list[traces.Page] = []
        self._is_stale = self._is_loading = False

    def show(self, node_id: str) -> None:
        """Read the node afresh. Calls that come while one is being read are served by one more reading."""
        if node_id != self.node_id:
            self.node_id = node_id
            self._page_limit = PAGES_AT_ONCE
        self._is_stale = True
        if not self._is_loading:
            self._is_loading = True
            self.run_worker(self._load())

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "more" or bool(self._pages and self._pages[-1]["next_cursor"])

    def action_more(self) -> None:
        self._page_limit += PAGES_AT_ONCE
        self.show(self.node_id)

    async def _load(self) -> None:
        try:
            while self._is_stale:
                self._is_stale = False
                pages = await self._read_pages(self.node_id)
                if pages != self._pages:
                    await self._draw(pages)
        except RomaError:
            return  # The screen's heading meets the same fault and says so.
        finally:
            self._is_loading = False

    async def _read_pages(self, node_id: str) -> list[traces.Page]:
        store = self._runs.store
        run = await store.run(self._run_id)
        pages = [await traces.node_page(store, run, node_id, None)]
        while pages[-1]["next_cursor"] and len(pages) < self._page_limit:
            pages.append(await traces.node_page(store, run, node_id, pages[-1]["next_cursor"]))
        return pages

    async def _draw(self, pages: list[traces.Page]) -> None:
        """A node that is redrawn as it works keeps its open steps, its scroll position and the focus."""
        node_id = pages[0]["node"]["id"]
        steps = self.query(Collapsible)
        focused = next((step.name for step in steps if step.has_focus_within), None)
        expanded: set[str | None] = set()
        scroll_y = 0.0
        if self._pages and self._pages[0]["node"]["id"] == node_id:
            expanded = {step.name for step in steps if not step.collapsed}
            scroll_y = self.scroll_y

        self._pages = pages
        self.border_title = f"Node {node_id}"
        widgets = _widgets(pages, expanded)
        async with self.batch():
            await self.remove_children()
            await self.mount_all(widgets)

        self.scroll_to(y=scroll_y, animate=False)
        for widget in widgets:
            if focused and widget.name == focused:
                widget.children[0].focus(scroll_visible=False)
        self.refresh_bindings()


def _widgets(pages: list[traces.Page], expanded: set[str | None]) -> list[Widget]:
    widgets: list[Widget] = [Static(labels.node_summary(pages[0]))]
    if result := "".join(page["result"] or "" for page in pages):
        widgets.append(Static(labels.plain(result), classes="result"))
    for page in pages:
        for step in page["steps"]:
            name = f"{step['path']}:{step.get('offset', 0)}"  # A long step comes in several parts.
            title = Content(labels.step_title(step)).markup
            body = Static(labels.step_body(pages[0], step))
            widgets.append(Collapsible(body, title=title, name=name, collapsed=name not in expanded))
    if pages[-1]["next_cursor"]:
        widgets.append(Static("There is more. Press m in this pane to read on.", classes="result"))
    return widgets
