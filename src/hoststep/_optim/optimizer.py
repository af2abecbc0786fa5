"""The torch.optim.Optimizer that all of hoststep's optimizers are."""

from hoststep._optim.average import Averaging
from hoststep._optim.checkpoints import Checkpointing
from hoststep._optim.in_backward import SteppingInBackward
from hoststep._optim.wrappers import Wrappable


class HostOptimizer(Wrappable, Averaging, Checkpointing, SteppingInBackward):
    """`hoststep.optimizer` makes its subclasses."""
