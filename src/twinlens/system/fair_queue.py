"""A queue in which callers take turns."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

# Who asks, from the widest group to the narrowest, such as (address, port, request).
Caller = tuple[Hashable, ...]

_Item = TypeVar("_Item")


class FairQueue(Generic[_Item]):
    """Groups take turns, and so do the members of each group. One caller's items keep their order.

    Items of the empty caller go first.
    """

    def __init__(self) -> None:
        self._items: deque[_Item] = deque()
        self._groups: dict[Hashable, FairQueue[_Item]] = {}
        self._length = 0
        self._first_was_served = False

    def __len__(self) -> int:
        return self._length

    def push(self, caller: Caller, item: _Item) -> None:
        self._length += 1
        if not caller:
            self._items.append(item)
            return
        if caller[0] not in self._groups:
            self._groups[caller[0]] = FairQueue()
        self._groups[caller[0]].push(caller[1:], item)

    def peek(self) -> _Item:
        return self._items[0] if self._items else self._groups[self._next_group()].peek()

    def pop(self) -> _Item:
        return self.pop_several(1, bool)[0]

    def pop_several(self, most: int, can_join: Callable[[_Item], object]) -> list[_Item]:
        """The next item. If it can join others, also those of its caller that follow and can, in the same turn."""
        if self._items:
            taken = [self._items.popleft()]
            while len(taken) < most and self._items and can_join(taken[0]) and can_join(self._items[0]):
                taken.append(self._items.popleft())
        else:
            key = self._next_group()
            taken = self._groups[key].pop_several(most, can_join)
            self._first_was_served = bool(self._groups[key])
            if not self._first_was_served:
                del self._groups[key]
        self._length -= len(taken)
        return taken

    def _next_group(self) -> Hashable:
        # A group goes to the back only now, so that one which arrived during its turn is ahead of it.
        if self._first_was_served:
            self._first_was_served = False
            key = next(iter(self._groups))
            self._groups[key] = self._groups.pop(key)
        return next(iter(self._groups))
