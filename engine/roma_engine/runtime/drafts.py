"""The drafts of the leaves that are at work on a repository."""

from roma_engine.runtime.run import Place, Run
from roma_engine.tools.repository import Draft


def open_drafts(run: Run) -> dict[str, Draft]:
    """By the id of the leaf's place."""
    return {}


def draft_at(at: Place) -> Draft | None:
    """The draft of the leaf that this place belongs to. None if the run has no repository."""
    drafts = at.run.cached(open_drafts)
    place = at.id
    while place and place not in drafts:
        place = place.rpartition("/")[0]
    return drafts.get(place)
