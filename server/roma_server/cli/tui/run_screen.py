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
from roma_engine.history.tree import Node, read_tree
from roma_engine.values.spec import ROOT
from roma_server.cli.tui import labels
from roma_server.cli.tui.decision import DecisionDialog
from roma_server.cli.tui.detail import Detail
from roma_server.contract.caller import Caller
from roma_server.service.runs import Runs
from roma_server.service.watching import edition

LOOK_SECONDS = 0.3


class RunScreen(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("a", "decide", "Decide"),
        Binding("escape", "dismiss", "All runs"),
    ]

    def __init__(self, runs: Runs, run_id: str) -> None:
        super().__init__()
        self._runs, self._run_id = runs, run_id
        self._summary, self._tree, self._list = Static(id="summary"), Tree[str]("", ROOT), OptionList()
        self._detail = Detail(runs, run_id)
        self._branches: dict[str, TreeNode[str]] = {ROOT: self._tree.root}
        self._drawn: dict[str, Node] = {}
        self._approvals: list[dict[str, Any]] = []

    def compose(self) -> ComposeResult:
        yield self._summary
        yield Horizontal(self._tree, self._detail)
        yield self._list
        yield Footer()

    def on_mount(self) -> None:
        self._tree.border_title, self._list.border_title = "Tree", "Waiting for you"
        self._tree.auto_expand, self._tree.guide_depth, self._list.display = False, 3, False
        self._tree.root.expand()
        self.run_worker(self._follow())

    async def _follow(self) -> None:
        runs, seen = self._runs, None
        while True:
            signal, started = runs.store.signal(self._run_id), anyio.current_time()
            try:
                run = await runs.get(Caller(), self._run_id)
                if seen != (seen := await edition(runs, run)):
                    state = await runs.state(run)
                    self._show_tree(await read_tree(runs.store, run))
                    self._show_approvals(state["approvals"])
                    self._summary.update(labels.heading(run, state))
            except RomaError as error:
                seen = None
                self._summary.update(labels.plain(str(error), "red"))
            await anyio.sleep(min(4 * (anyio.current_time() - started), 3))  # A huge tree is drawn less often.
            await signal.wait(LOOK_SECONDS)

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
        chosen, before, self._drawn = self._detail.node_id, self._drawn, nodes
        if nodes[chosen] != before.get(chosen) or not nodes[chosen].ended:
            self._detail.show(chosen)

    def _show_approvals(self, approvals: list[dict[str, Any]]) -> None:
        if approvals != self._approvals:
            self._approvals, self._list.display = approvals, bool(approvals)
            self._list.set_options(
                labels.line(f"{item['node_id']} {item['kind']}: {item.get('tool') or item['goal']}")
                for item in approvals
            )
            self._list.highlighted = 0 if approvals else None
            self.refresh_bindings()

    def on_tree_node_highlighted(self, event: Tree.NodeHighlighted[str]) -> None:
        self._detail.show(event.node.data or ROOT)

    def on_option_list_option_selected(self) -> None:
        self.action_decide()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "decide" or bool(self._approvals)

    def action_decide(self) -> None:
        if self._approvals:
            self.app.push_screen(DecisionDialog(self._runs, self._run_id, self._approvals[self._list.highlighted or 0]))
