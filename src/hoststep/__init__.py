"""PyTorch optimizers that run at the memory-bandwidth limit of any CPU, with no compiler."""

from hoststep import _import_torch  # noqa: F401
from hoststep._kernels import State, torch_call
from hoststep._kernels.tracing.totals import total
from hoststep._optim.decorator import optimizer
from hoststep._optimizers.adadelta import Adadelta
from hoststep._optimizers.adafactor import Adafactor
from hoststep._optimizers.adagrad import Adagrad
from hoststep._optimizers.adam import Adam
from hoststep._optimizers.adamax import Adamax
from hoststep._optimizers.adamw import AdamW
from hoststep._optimizers.asgd import ASGD
from hoststep._optimizers.came import CAME
from hoststep._optimizers.lamb import Lamb
from hoststep._optimizers.lion import Lion
from hoststep._optimizers.muon import Muon
from hoststep._optimizers.muon_groups import muon_groups
from hoststep._optimizers.nadam import NAdam
from hoststep._optimizers.prodigy import Prodigy
from hoststep._optimizers.radam import RAdam
from hoststep._optimizers.rmsprop import RMSprop
from hoststep._optimizers.rowwise_adagrad import RowwiseAdagrad
from hoststep._optimizers.rprop import Rprop
from hoststep._optimizers.schedule_free import AdamWScheduleFree
from hoststep._optimizers.sgd import SGD
from hoststep._optimizers.sparse_adam import SparseAdam

__version__ = "0.1.0"

__all__ = [
    "ASGD",
    "CAME",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "AdamWScheduleFree",
    "Adamax",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "Prodigy",
    "RAdam",
    "RMSprop",
    "RowwiseAdagrad",
    "Rprop",
    "SparseAdam",
    "State",
    "muon_groups",
    "optimizer",
    "torch_call",
    "total",
]

State.__module__ = __name__
