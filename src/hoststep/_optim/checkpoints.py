"""`state_dict()` and `load_state_dict()`."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer

from hoststep._optim.base import BaseOptimizer
from hoststep._state.checkpoint import loading, saving


class Checkpointing(BaseOptimizer):
    def state_dict(self, *, portable: bool = False) -> dict[str, Any]:
        """With `portable`, moments are decoded and residuals left out, as torch.optim has it."""
        self._refuse_in_backward("state_dict()")

        def convert(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            if portable:
                return saving.make_portable(self.param_groups, saved, self._rule)
            ordinals = self._stepper.ordinals.known
            return saving.make_checkpoint(self.param_groups, saved, self._rule, ordinals)

        with (
            self._lock,
            self.register_state_dict_post_hook(convert, prepend=True),
        ):  # Before the user's.
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint of ours or of torch.optim's, converted to this optimizer's formats.

        One that does not fit is refused whole.
        """
        self._refuse_in_backward("load_state_dict()")
        ordinals: dict[Tensor, int] = {}

        def convert(saved: dict[str, Any]) -> tuple[dict[Any, Any], list[dict[str, Any]]]:
            groups = [
                {**group, **self._fixed} for group in loading.merge_groups(self.param_groups, saved)
            ]
            options = self._own_options.running().read_all(groups)
            states, found = loading.load_states(
                self._rule, self.param_groups, saved, options, self.state
            )
            loading.warn_of_lost_guards(self.param_groups, groups)
            ordinals.update(found)
            return states, groups

        with self._lock:
            loading.load_whole(
                self, state_dict, convert, lambda: self._stepper.ordinals.known.update(ordinals)
            )
