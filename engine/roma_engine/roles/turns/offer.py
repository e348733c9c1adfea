"""The tools that a conversation lists. The list is fixed at its first turn.

A model with native calls can call only what is listed, so it is offered from the start all that it may come to need.
One that writes its calls as text is told of further tools when they are needed, at the prompt's end.
"""

from roma_engine.models.protocol import Call, ToolSpec, list_tools, signature
from roma_engine.roles.references import readers
from roma_engine.roles.turns.prompt import Prompt
from roma_engine.roles.turns.window import Window
from roma_engine.runtime.run import Place
from roma_engine.text.json_replies import first_object
from roma_engine.text.strings import shorten
from roma_engine.tools import search

MOST_TOOLS_OFFERED = 32  # A leaf with more finds them by search.
GENERAL_TOOLS = ("code__run", "data__query")  # No goal names them, yet they serve most.
SHORT_DESCRIPTION = 200
CALL_FOUND = ToolSpec(
    name="tools__call",
    description=f"Call a tool that {search.FIND} returned.",
    parameters={
        "type": "object",
        "properties": {
            "name": {"type": "string"},
            # Text, because some providers refuse an object whose properties are not listed.
            "arguments": {"type": "string", "description": "A JSON object."},
        },
        "required": ["name", "arguments"],
    },
)


class Offer:
    def __init__(self, at: Place, prompt: Prompt, window: Window) -> None:
        self._goal = at.task.goal
        self._toolbox = at.run.toolbox
        self._tools = prompt.tools
        self._window = window

    def own_tools(self) -> list[ToolSpec]:
        """All of the leaf's tools; or, if they are too many, a search and the likeliest of them."""
        tools = self._tools
        room = self._window.whole // 4
        if len(tools) <= MOST_TOOLS_OFFERED:
            specs = [self._toolbox.spec(name, tool) for name, tool in tools.items()]
            if self._window.size_of_tools(specs) <= room:
                return specs
        finding = [self._toolbox.spec(search.FIND, search.finder(tools))]
        if self._window.traits.native_tools:
            finding.append(CALL_FOUND)
        specs = []
        for name in dict.fromkeys([*GENERAL_TOOLS, *search.rank(tools, self._goal, search.TOOLS_FOUND)]):
            if name not in tools:
                continue
            spec = self._toolbox.spec(name, tools[name])
            if self._window.size_of_tools([*specs, spec]) <= room:
                specs.append(spec)
        return [*finding, *specs]

    def readers(self) -> list[ToolSpec]:
        return [self._toolbox.spec(name, tool) for name, tool in readers().items()]

    def announcement_of_readers(self) -> str:
        """For a model that writes its calls as text."""
        return list_tools(self.readers())

    def definitions(self, names: list[str], room: int) -> str:
        """What a model needs in order to call the tools that it found: their schemas, or else their signatures."""
        specs = [self._toolbox.spec(name, self._tools[name]) for name in names if name in self._tools]
        if not specs:
            return ""
        lead = f"Call these through {CALL_FOUND.name}:" if self._window.traits.native_tools else "You can now call:"
        whole = "\n".join([lead, *(spec.model_dump_json() for spec in specs)])
        if self._window.traits.native_tools and self._window.size(whole) <= room:
            return whole
        lines = [lead]
        for spec in specs:
            description = " ".join(shorten(spec.description, SHORT_DESCRIPTION).split())
            lines.append(f"{spec.name}({signature(spec.parameters)}): {description}")
        return "\n".join(lines)


def unwrapped(call: Call) -> Call:
    """The call that is meant, if this one goes through `tools__call`."""
    if call.name != CALL_FOUND.name or isinstance(call.arguments, str):
        return call
    arguments = call.arguments.get("arguments") or {}
    if not isinstance(arguments, dict):
        arguments = first_object(str(arguments))
    return Call(id=call.id, name=str(call.arguments.get("name", "")), arguments=arguments)
