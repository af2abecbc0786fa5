"""DeepSpeed's optimizer ops and classes, on hoststep's kernels.

Only `install` and `widen_checkpoint` need DeepSpeed itself.
"""

from hoststep.deepspeed import cpu_adagrad, cpu_adam, cpu_lion, fused_adam, fused_lion
from hoststep.deepspeed._cpu_optimizers import (
    DeepSpeedCPUAdagrad,
    DeepSpeedCPUAdam,
    DeepSpeedCPULion,
)
from hoststep.deepspeed._fused_lamb import FusedLamb
from hoststep.deepspeed._fused_optimizers import FusedAdam, FusedLion
from hoststep.deepspeed._install import install
from hoststep.deepspeed._universal import widen_checkpoint

__all__ = [
    "DeepSpeedCPUAdagrad",
    "DeepSpeedCPUAdam",
    "DeepSpeedCPULion",
    "FusedAdam",
    "FusedLamb",
    "FusedLion",
    "cpu_adagrad",
    "cpu_adam",
    "cpu_lion",
    "fused_adam",
    "fused_lion",
    "install",
    "widen_checkpoint",
]
