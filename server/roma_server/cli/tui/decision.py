"""Deciding one approval. The dialog stays bound to what it shows, whatever else arrives meanwhile."""

from typing import Any, ClassVar

from pydantic import ValidationError
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Static, TextArea

from roma_engine import RomaError
from roma_engine.errors import explain
from roma_server.cli.tui import labels
from roma_server.contract.arguments import Approve
from roma_server.contract.caller import Caller
from roma_server.service.runs import Runs
from roma_server.terminal import describe_approval


class DecisionDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Later")]
    AUTO_FOCUS = "VerticalScroll"  # Not a button, so that a key pressed twice decides nothing.

    def __init__(self, runs: Runs, run_id: str, approval: dict[str, Any]) -> None:
        super().__init__()
        self._runs = runs
        self._run_id = run_id
        self._approval = approval
        self._is_question = approval["kind"] == "question"

    def compose(self) -> ComposeResult:
        hint = "Your answer" if self._is_question else "Feedback for the agents. Revise needs some."
        with Vertical() as box:
            box.border_title = f"Node {self._approval['node_id']}: {self._approval['kind']}"
            box.border_subtitle = "Tab moves · Esc decides later"
            _heading, _, description = describe_approval(self._approval).partition("\n")
            yield VerticalScroll(Static(labels.plain(description.rstrip())))
            yield TextArea(placeholder=hint)
            yield Static(id="problem")
            with Horizontal():
                yield Button("Answer" if self._is_question else "Approve", "success", id="approve")
                if not self._is_question:
                    yield Button("Revise", "warning", id="revise")
                yield Button("Reject", "error", id="reject")

    async def on_button_pressed(self, event: Button.Pressed) -> None:
        if not self.is_active:  # A second press, queued behind the first.
            return
        try:
            await self._decide(str(event.button.id), self.query_one(TextArea).text)
        except (RomaError, ValidationError) as error:
            problem = explain(error) if isinstance(error, ValidationError) else str(error)
            self.query_one("#problem", Static).update(labels.plain(problem))
        else:
            self.dismiss()

    async def _decide(self, decision: str, text: str) -> None:
        ids = [self._approval["id"]]
        field = "result" if self._is_question and decision == "approve" else "feedback"
        if field == "result" and not text.strip():
            raise RomaError("Type the answer first.")
        given = {"run_id": self._run_id, "approval_ids": ids, "decision": decision, field: text}
        if dropped := await self._runs.approve(Caller(), Approve.model_validate(given)):
            raise RomaError(f"This was decided elsewhere, or the run has ended. {dropped.standing[0].message}")
