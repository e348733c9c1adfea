"""A pipe from one for_each to the next, so that each item goes on as soon as it is ready."""

from collections import defaultdict
from collections.abc import Callable

from roma_engine.runtime.activity import Activity, Gate
from roma_engine.values.tasks import Item


class Feed:
    def __init__(self, activity: Activity, on_open: Callable[[], None]) -> None:
        self.names: list[str] | None = None
        """None until the first for_each has its list."""
        self.listed_by_code = False
        self._activity = activity
        self._on_open = on_open
        self._items: dict[int, Item] = {}
        self._gates: dict[int, Gate] = defaultdict(Gate)

    def open(self, names: list[str], *, listed_by_code: bool) -> None:
        self.names = names
        self.listed_by_code = listed_by_code
        self._on_open()

    def publish(self, index: int, item: Item) -> None:
        self._items.setdefault(index, item)
        if gate := self._gates.pop(index, None):
            gate.open()

    def close(self, items: list[Item] | None) -> None:
        """The first for_each has ended, with these items or with none. Nothing waits any longer."""
        for index, name in enumerate(self.names or ()):
            self.publish(index, items[index] if items else Item(name=name, error="The step before gave no result."))

    async def item(self, index: int) -> Item:
        if index not in self._items:
            await self._gates[index].wait(self._activity)
        return self._items[index]
