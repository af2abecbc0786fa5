"""Slots that are made by hand, with no optimizer behind them."""

import torch

from hoststep._backends import Row
from hoststep._ir import Kernel
from hoststep._probe.slot import Slot
from hoststep._probe.watches import Form, Watch

_NO_KERNEL = Kernel("nothing", [], {})


def idle_row(addresses):
    return Row(_NO_KERNEL, 0, None, torch.device("cpu"), spare=addresses)


def slot_for(tensors, roles, row=None):
    """The probe must be given its tensors."""
    slot, pairs = Slot("layer"), enumerate(zip(tensors, roles, strict=True))
    watches = [Watch("", place, role, Form.of(tensor)) for place, (tensor, role) in pairs]
    slot.fill(watches, row or idle_row(len(tensors)))
    return slot
