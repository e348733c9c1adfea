"""Guidance that a person gives a run while it works."""

from pydantic import BaseModel, Field

from roma_engine.text.strings import shorten

STEER = "steer"  # The role of the steps that hold it. They are the root's, so that one short query finds them all.
LONGEST_GOAL_SHOWN = 150


class Steer(BaseModel):
    number: int
    node_id: str = Field(description="The subtree that it is for.")
    feedback: str
    goal: str = Field(default="", description="That node's.")
    finished: int = Field(default=0, description="How many of the subtree's tasks had finished without it.")
    under_way: int = Field(default=0, description="How many had a call in flight.")

    @property
    def mark(self) -> str:
        """Words by which a prompt that includes it is known."""
        return f"guidance {self.number} from the user"

    def label(self, node_id: str, path: str) -> str | None:
        """How the request at this position introduces it. None if that request has nothing to do with it."""
        if is_within(node_id, self.node_id):
            return f"{self.mark}, which outranks what came before"
        # Those above must not undo what was asked for. And a batch's call is at one item, but made for several.
        is_batch_beside = "/batch-" in path and _parent(node_id) == _parent(self.node_id)
        if is_within(self.node_id, node_id) or is_batch_beside:
            return f"{self.mark}, only for the part: {shorten(self.goal, LONGEST_GOAL_SHOWN)}"
        return None


def is_within(node_id: str, top: str) -> bool:
    return f"{node_id}.".startswith(f"{top}.")


def _parent(node_id: str) -> str:
    return node_id.rpartition(".")[0]
