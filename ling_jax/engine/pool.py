"""Allocates cache pages and state slots by reference counting."""

from collections.abc import Iterable


class Pool:
    """The numbers from 0 to `size` - 1, each of which is free when nothing refers to it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.free = list(range(size))
        self._references = [0] * size

    def take(self) -> int:
        """Allocates a free number, with one reference."""
        number = self.free.pop()
        self._references[number] = 1
        return number

    def has_one_holder(self, number: int) -> bool:
        """Whether one more release would free a number."""
        return self._references[number] == 1

    def share(self, numbers: Iterable[int]) -> None:
        """Adds a reference to each number."""
        for number in numbers:
            self._references[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        """Drops a reference to each number, and frees those that have none left."""
        for number in numbers:
            self._references[number] -= 1
            if not self._references[number]:
                self.free.append(number)
