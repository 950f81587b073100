"""Numbered things, pages or state slots, that are free once nothing holds them."""

from collections.abc import Iterable


class Pool:
    def __init__(self, size: int) -> None:
        self.size, self.free = size, list(range(size))
        self._holders = [0] * size

    def take(self) -> int:
        number = self.free.pop()
        self._holders[number] = 1
        return number

    def share(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._holders[number] += 1

    def release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._holders[number] -= 1
            if not self._holders[number]:
                self.free.append(number)
