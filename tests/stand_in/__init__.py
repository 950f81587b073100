"""A stand-in for CANN and some cards: ACL, HCCL and a compiler, over the emulator.

It is test equipment. tests/card/conftest.py says how to use it. It is written from Huawei's headers
and documentation, and has never been compared with a card.

- installation.py builds a folder that looks like CANN's, from native/, include/ and bisheng.py.
- control.py sets it up, injects faults and reads its counters.
- service.py does, in the tests' own process, what needs the backend's Python: embedding.py encodes
  Programs for the compiler, and clock.py times launches.
"""

from tests.stand_in.control import ALWAYS, Counters, StandIn

__all__ = ["ALWAYS", "Counters", "StandIn"]
