"""Connects groups of ranks with HCCL communicators."""

from collections.abc import Mapping
from ctypes import c_void_p

import numpy as np

from ascend_xla_backend.runtime.acl.binding import Constant
from ascend_xla_backend.runtime.acl.card import Card, Devices
from ascend_xla_backend.runtime.acl.device import Device, Resource
from ascend_xla_backend.runtime.acl.library import Groups
from ascend_xla_backend.runtime.host import from_every_process


def connect(card: Card, devices: Devices, groups: Groups) -> Mapping[int, Resource]:
    """Returns each rank's communicator in its group. Other processes must do the same meanwhile."""
    group_of = {rank: group for group in groups for rank in group}
    doing = f"connecting to the other ranks in groups of {len(groups[0])}"

    def root_info(rank: int, device: Device) -> np.ndarray:
        """Returns the address at which the first of a group listens for the rest."""
        info = np.zeros(Constant.HCCL_ROOT_INFO_BYTES, np.uint8)
        if rank == group_of[rank][0]:
            card.acl.call("HcclGetRootInfo", info.ctypes.data)
        return info

    infos = card.each(devices, root_info, doing)
    if len(devices) < len(group_of):
        infos = from_every_process(infos)

    def join(rank: int, device: Device) -> Resource:
        group = group_of[rank]
        root = infos[group[0]].ctypes.data
        communicator = c_void_p()
        card.acl.call("HcclCommInitRootInfo", len(group), root, group.index(rank), communicator)
        return device.own(communicator, "HcclCommDestroy")

    return card.each(devices, join, doing)
