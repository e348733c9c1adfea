"""A model's window: what things take of it, and cutting texts to fit."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass

from roma_engine.models.protocol import Message, ToolSpec, Traits, list_tools
from roma_engine.text.strings import head, size, size_in_bytes

MESSAGE_FRAME = 40
CALL_FRAME = 10
TOOL_FRAME = 40
IMAGE_SIZE = 4000  # Providers scale an image down to about 1,300 tokens.
MOST_REFITS = 4


@dataclass(frozen=True)
class Window:
    """It is measured in bytes of UTF-8. A host counts those, and for a model they stand for tokens."""

    traits: Traits
    is_host: bool

    @property
    def whole(self) -> int:
        return self.traits.prompt_characters

    @property
    def for_one_turn(self) -> int:
        """The most that the outputs of one reply's calls may take."""
        if self.is_host:
            return self.whole * 3 // 5  # Its window is small, and this much lets a file's page come whole.
        return self.whole * 2 // 5

    @property
    def for_one_page(self) -> int:
        """A page of a cut text must arrive whole, even in a conversation that was just compacted."""
        return self.whole // 4

    def size(self, value: object) -> int:
        return size_in_bytes(value)

    def size_of_tools(self, tools: Sequence[ToolSpec]) -> int:
        if not tools:
            return 0
        if self.traits.native_tools:
            return sum(self.size(tool.model_dump()) + TOOL_FRAME for tool in tools)
        return self.size(list_tools(list(tools)))

    def size_of_messages(self, messages: Iterable[Message]) -> int:
        total = 0
        for message in messages:
            total += self.size(message.content) + MESSAGE_FRAME + IMAGE_SIZE * len(message.images or ())
            total += sum(self.size(call.model_dump_json()) + CALL_FRAME for call in message.calls or ())
            if message.carry:
                total += self.size(message.carry)
        return total

    def head(self, text: str, room: int) -> str:
        """A start of the text that fits."""
        return head(text, room, size_in_bytes)

    async def fitted(self, write: Callable[[int], Awaitable[str]], room: int) -> str:
        """`write` is given a number of characters, and fewer again while its text takes more than `room`."""
        characters = room
        text = await write(characters)
        for _ in range(MOST_REFITS):
            taken = self.size(text)
            if taken <= room or taken == size(text):
                break
            characters = min(characters, size(text)) * room // taken - MESSAGE_FRAME
            text = await write(characters)
        return text
