"""Lets PyTorch's CPU tensors play a card's, in place of the wrapper's `Npu`."""

from contextlib import contextmanager
from ctypes import c_void_p

from tests.stand_in.raw import TO_DEVICE, TO_HOST, Card


class Staging:
    """Copies a launch's tensors to the stand-in and back.

    Each gets an allocation of exactly its size, so a kernel that passes its end is a fault.
    """

    def __init__(self, stand_in):
        self.card = Card(stand_in)
        self.launches = []  # the host address of each tensor

    def check(self, device, chip, cube_cores):
        assert device.type == "cpu"

    def is_row_major(self, tensor):
        return True

    @contextmanager
    def launching(self, tensors):
        card = self.card
        self.launches.append([x.data_ptr() for x in tensors])
        pointers = [card.allocate(x.nbytes) if x.nbytes else 0 for x in tensors]
        staged = [(p, x.data_ptr(), x.nbytes) for p, x in zip(pointers, tensors, strict=True) if p]
        for pointer, host, size in staged:
            card.do("aclrtMemcpy", pointer, size, host, size, TO_DEVICE)
        try:
            yield c_void_p(card.stream), pointers
            assert card.wait() == 0
            for pointer, host, size in staged:
                card.do("aclrtMemcpy", host, size, pointer, size, TO_HOST)
        finally:
            for pointer, _, _ in staged:
                card.code("aclrtFree", pointer)
