"""Doing a node's work for a whole list at once, though ComfyUI runs the node for one item at a time.

The host asks `check_lazy_status` about every item before it executes the first, so the node can learn the
list there. `is_input_list` would do too, but it changes the node's sockets, and one blocked item blocks all.
"""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from comfy_execution.utils import get_executing_context

Item = TypeVar("Item")
Result = TypeVar("Result")


class ListAhead(Generic[Item, Result]):
    """A helper that gathers a node's list items, does their work at once, and gives each run its own result."""

    def __init__(self, work: Callable[[Sequence[Item]], list[Result]]) -> None:
        self._work = work
        self._node: object = None
        self._items: dict[int | None, Item] = {}
        self._results: dict[int | None, Result] = {}

    def expect(self, item: Item) -> None:
        running = get_executing_context()
        if running is None:
            return
        node = running.prompt_id, running.node_id
        if node != self._node or running.list_index in self._items or self._results:
            self._node, self._items, self._results = node, {}, {}  # what an interrupted run left
        self._items[running.list_index] = item

    def result(self, item: Item) -> Result:
        running = get_executing_context()
        if running is None or (running.prompt_id, running.node_id) != self._node:
            return self._work([item])[0]
        items, self._items = self._items, {}
        if running.list_index in items:
            items[running.list_index] = item
            self._results = dict(zip(items, self._work(list(items.values())), strict=True))
        if running.list_index in self._results:
            return self._results.pop(running.list_index)
        return self._work([item])[0]


class ListWatch:
    """A helper that tells a node whether it runs for a list, already when it executes the first item."""

    def __init__(self) -> None:
        self._node: object = None

    def expect(self) -> None:
        running = get_executing_context()
        if running is not None and running.list_index:
            self._node = running.prompt_id, running.node_id

    def has_several(self) -> bool:
        running = get_executing_context()
        return running is not None and (running.prompt_id, running.node_id) == self._node
