"""The optimizer ids of one op module."""

import logging
import operator

from hoststep._backends.cpu.targets import target_name
from hoststep.deepspeed._settings import Settings, check

logger = logging.getLogger("hoststep.deepspeed")


def _announce(message: str) -> None:
    """The caller asked for this line, so it shows whatever the logging level is."""
    if logger.hasHandlers():
        logger.handle(logger.makeRecord(logger.name, logging.INFO, __file__, 0, message, (), None))
    else:
        print(message)


class Registry:
    """An update's own arguments override those of the creation, so only adamw_mode is kept."""

    def __init__(self, optimizer: str) -> None:
        self._optimizer = optimizer
        self._modes: dict[int, bool] = {}

    def create(self, optimizer_id: int, settings: Settings, should_log: bool) -> None:
        optimizer_id = operator.index(optimizer_id)
        check(settings)
        if should_log:
            target = target_name()
            shown = ", ".join(f"{name}={value}" for name, value in settings.items())
            _announce(f"hoststep's {self._optimizer} {optimizer_id} runs on {target}: {shown}")
        self._modes[optimizer_id] = settings.get("adamw_mode", False)

    def require(self, optimizer_id: int) -> bool:
        """Raises for an unknown id. Gives a known one's adamw_mode."""
        if optimizer_id not in self._modes:
            raise ValueError(
                f"no {self._optimizer} optimizer has the id {optimizer_id!r}; "
                f"call create_{self._optimizer} first"
            )
        return self._modes[optimizer_id]

    def destroy(self, optimizer_id: int) -> None:
        self.require(optimizer_id)
        del self._modes[optimizer_id]


def learning_rate(alpha: float | None, lr: float | None, default: float) -> float:
    if alpha is not None and lr is not None:
        raise TypeError("lr is another name for alpha; give only one")
    return next(rate for rate in (alpha, lr, default) if rate is not None)
