"""`state_dict()` and `load_state_dict()`."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer

from hoststep._optim.base import BaseOptimizer
from hoststep._options import check_agreement, in_group
from hoststep._state.checkpoint import loading, saving


class Checkpointing(BaseOptimizer):
    def state_dict(self, *, portable: bool = False) -> dict[str, Any]:
        """With `portable`, moments are decoded and residuals left out, as torch.optim has it."""
        self._refuse_in_backward("state_dict()")

        def convert(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            rules = [self._class_of(group)._rule for group in self.param_groups]
            if portable:
                return saving.make_portable(self.param_groups, saved, rules)
            ordinals = self._stepper.ordinals.known
            return saving.make_checkpoint(self.param_groups, saved, rules, ordinals)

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
            merged = loading.merge_groups(self.param_groups, saved)
            groups = [{**group, **self._class_of(group)._fixed} for group in merged]
            options = [
                self._options_of(group).running().read(group, in_group(index))
                for index, group in enumerate(groups)
            ]
            for index, of_group in enumerate(options):
                check_agreement(options[0], of_group, in_group(index))
            states, found = loading.load_states(
                [self._class_of(group)._rule for group in groups],
                self.param_groups,
                saved,
                lambda group, param: self._placed(param, options[group]),
                self.state,
            )
            loading.warn_of_lost_guards(self.param_groups, groups)
            ordinals.update(found)
            return states, groups

        with self._lock:
            loading.load_whole(
                self, state_dict, convert, lambda: self._stepper.ordinals.known.update(ordinals)
            )
