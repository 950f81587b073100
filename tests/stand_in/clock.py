"""The stand-in's clock: the timing model, under a chip that the test chooses."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from ascend_xla_backend.exporter.arguments import arguments_of
from ascend_xla_backend.program.dtypes import NUMPY
from ascend_xla_backend.program.executable_parser import parse
from ascend_xla_backend.program.scalar_operands import controlling_operands
from ascend_xla_backend.timing.engine import L2Cache, Placement, Simulation

_ADDRESS_SPACE = 2**46  # of one device


class Clock:
    """Times each launch at its real addresses, and with its real controlling operands.

    If `warm_l2`, each device's L2 keeps its lines from launch to launch, as a card's does. Copies
    and fills take no time. They drop the lines that they overwrite, and evict no others.
    """

    def __init__(self, chip, warm_l2, noise, seed):
        self._chip = chip
        self._warm_l2 = warm_l2
        self._noise = noise
        self._random = np.random.default_rng(seed)
        self._simulations = {}
        self._cold_times = {}
        self._caches = defaultdict(lambda: L2Cache(chip))
        self._histories = defaultdict(list)

    def launch(self, device, addresses, text, values):
        """Returns the microseconds of a launch. `values` joins its controlling operands' bytes."""
        if self._warm_l2:
            time_us = self._warm_time(device, addresses, text, values)
        else:
            time_us = self._cold_time(text, values)
        return time_us * np.exp(self._noise * self._random.standard_normal())

    def replace(self, device, address, size):
        if device in self._caches:
            self._caches[device].invalidate(address % _ADDRESS_SPACE, size)
            self._histories[device].clear()

    def _cold_time(self, text, values):
        if (text, values) not in self._cold_times:
            self._cold_times[text, values] = self._run(self._simulation(text, values), None)
        return self._cold_times[text, values]

    def _warm_time(self, device, addresses, text, values):
        """After two equal launches in a row, L2 is taken to be steady, and the time repeats."""
        launch = addresses, text, values
        history = self._histories[device]
        if [earlier for earlier, _ in history] == [launch, launch]:
            return history[-1][1]
        simulation = self._simulation(text, values)
        program = simulation.program
        offsets = (address % _ADDRESS_SPACE for address in addresses)
        places = dict(zip(arguments_of(program), offsets, strict=True))
        placement = Placement(self._caches[device], places, [program.workspace])
        time_us = self._run(simulation, placement)
        history[:] = [*history[-1:], (launch, time_us)]
        return time_us

    def _simulation(self, text, values):
        if text not in self._simulations:
            self._simulations[text] = Simulation(replace(parse(text), chip=self._chip), {})
        simulation = self._simulations[text]
        program = simulation.program
        constants = program.constants
        known = {constants: np.array(constants.data, NUMPY[constants.dtype], order="C")}
        for tensor in controlling_operands(program):
            known[tensor] = np.frombuffer(values[: tensor.size], np.uint8)
            values = values[tensor.size :]
        return simulation.with_values(known)

    def _run(self, simulation, placement):
        cycles = simulation.run(placement=placement).cycles
        return simulation.launch_us + cycles / self._chip.clock_mhz
