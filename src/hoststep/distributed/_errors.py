"""The errors after which a group is still usable."""

import torch.distributed as dist


class Refused(dist.DistBackendError):
    """Leaves the tensor as it was and the ranks in step."""


class Unwritten(Refused):
    """Raised on one rank alone: its values were counted, and its tensor cannot take the result."""
