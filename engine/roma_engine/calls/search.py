"""A web search by a model's own provider. It is a model call like any other: recorded, and paid from the budget."""

from roma_engine.calls.model import call_model
from roma_engine.errors import Failure, ToolError
from roma_engine.models.fallback import members
from roma_engine.models.protocol import Message, Reply, Request, Traits
from roma_engine.models.retries import Remote
from roma_engine.runtime.run import Place
from roma_engine.storage.records import Step
from roma_engine.values.spec import LIMIT_CODES

INSTRUCTIONS = (
    "Search the web for what the task names. Report briefly what the pages that you find say, and cite each one. "
    "Add nothing from memory. If you find nothing, say so."
)
REMEDY = "The operator can name a model that searches under [models.search], or turn provider_search off."


async def search_web(at: Place, query: str) -> Reply:
    model = at.run.model("search", "executor")
    if not all(isinstance(member, Remote) for member in members(model)):
        raise ToolError(f"{model.name} is not a provider's model, so it has no web search. {REMEDY}")

    async def draft(traits: Traits, step: Step) -> Request:
        messages = [Message(role="system", content=INSTRUCTIONS), Message(role="user", content=f"<task>{query}</task>")]
        return Request(role="executor", messages=messages, web_search=True)

    try:
        return await call_model(at, "search", model, draft)
    except Failure as failure:
        if failure.code in LIMIT_CODES:
            raise
        raise ToolError(f"The provider's search failed ({failure}). {REMEDY}") from None
