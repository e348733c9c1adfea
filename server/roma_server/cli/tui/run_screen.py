"""One run: its tree, the chosen node's detail, and what waits for a decision."""

from typing import Any, ClassVar

import anyio
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Footer, OptionList, Static, Tree
from textual.widgets.tree import TreeNode

from roma_engine import RomaError
from roma_engine.history.tree import Node
from roma_engine.storage.records import RunRecord
from roma_engine.values.spec import ROOT
from roma_server.cli.tui import labels
from roma_server.cli.tui.decision import DecisionDialog
from roma_server.cli.tui.detail import Detail
from roma_server.contract.caller import Caller
from roma_server.service.runs import Runs

POLL_SECONDS = 0.3
REST_FACTOR = 4  # The screen rests this many times as long as it drew, so a huge tree is drawn less often.
LONGEST_REST_SECONDS = 3


class RunScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "decide", "Decide"),
        Binding("escape", "dismiss", "All runs"),
    ]

    def __init__(self, runs: Runs, run_id: str) -> None:
        super().__init__()
        self._runs = runs
        self._run_id = run_id
        self._summary = Static(id="summary")
        self._tree = Tree[str]("", ROOT)
        self._approval_list = OptionList()
        self._detail = Detail(runs, run_id)
        self._branches: dict[str, TreeNode[str]] = {ROOT: self._tree.root}
        self._drawn: dict[str, Node] = {}
        self._approvals: list[dict[str, Any]] = []

    def compose(self) -> ComposeResult:
        yield self._summary
        yield Horizontal(self._tree, self._detail)
        yield self._approval_list
        yield Footer()

    def on_mount(self) -> None:
        self._tree.border_title = "Tree"
        self._approval_list.border_title = "Waiting for you"
        self._tree.auto_expand = False
        self._tree.guide_depth = 3
        self._approval_list.display = False
        self._tree.root.expand()
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        """Redraw on each change. Unlike `Runs.changes`, this outlasts a fault and the run's end."""
        drawn_edition = None
        while True:
            signal = self._runs.store.signal(self._run_id)
            started = anyio.current_time()
            try:
                run = await self._runs.get(Caller(), self._run_id)
                edition = await self._runs.edition(run)
                if edition != drawn_edition:
                    drawn_edition = edition
                    await self._show_run(run)
            except RomaError as error:
                drawn_edition = None
                self._summary.update(labels.plain(str(error), "red"))
            took = anyio.current_time() - started
            await anyio.sleep(min(REST_FACTOR * took, LONGEST_REST_SECONDS))
            await signal.wait(POLL_SECONDS)

    async def _show_run(self, run: RunRecord) -> None:
        state = await self._runs.state(run)
        self._show_tree(await self._runs.tree(run))
        self._show_approvals(state["approvals"])
        self._summary.update(labels.heading(run, state))

    def _show_tree(self, nodes: dict[str, Node]) -> None:
        for node in nodes.values():
            if node.id not in self._branches:
                parent = self._branches[node.parent]
                if not parent.children:
                    parent.allow_expand = True
                    parent.expand()
                self._branches[node.id] = parent.add_leaf(labels.node(node), node.id)
            elif node != self._drawn.get(node.id):
                self._branches[node.id].set_label(labels.node(node))
        chosen = self._detail.node_id
        before = self._drawn
        self._drawn = nodes
        if nodes[chosen] != before.get(chosen) or not nodes[chosen].ended:
            self._detail.show(chosen)

    def _show_approvals(self, approvals: list[dict[str, Any]]) -> None:
        if approvals != self._approvals:
            self._approvals = approvals
            self._approval_list.display = bool(approvals)
            self._approval_list.set_options(
                labels.line(f"{item['node_id']} {item['kind']}: {item.get('tool') or item['goal']}")
                for item in approvals
            )
            self._approval_list.highlighted = 0 if approvals else None
            self.refresh_bindings()

    def on_tree_node_highlighted(self, event: Tree.NodeHighlighted[str]) -> None:
        self._detail.show(event.node.data or ROOT)

    def on_option_list_option_selected(self) -> None:
        self.action_decide()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "decide" or bool(self._approvals)

    def action_decide(self) -> None:
        if self._approvals:
            approval = self._approvals[self._approval_list.highlighted or 0]
            self.app.push_screen(DecisionDialog(self._runs, self._run_id, approval))
