"""`state_dict()` and `load_state_dict()`."""

from typing import Any

from torch import Tensor

from hoststep._optim.base import BaseOptimizer
from hoststep._options import check_agreement, in_group
from hoststep._state.checkpoint import loading, saving


class Checkpointing(BaseOptimizer):
    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "differentiable" not in self._options.defaults:
            # torch adds it. New groups would hold it, and torch.distributed.checkpoint would then
            # demand it of checkpoints.
            self.defaults.pop("differentiable", None)

    def state_dict(self, *, portable: bool = False) -> dict[str, Any]:
        """With `portable`, moments are decoded and residuals left out, as torch.optim has it."""
        self._refuse_in_backward("state_dict()")

        def convert(saved: dict[str, Any]) -> dict[str, Any]:
            rules = [self._class_of(group)._rule for group in self.param_groups]
            if portable:
                return saving.make_portable(self.param_groups, saved, rules)
            ordinals = self._stepper.ordinals.known
            return saving.make_checkpoint(self.param_groups, saved, rules, ordinals)

        with self._lock:
            return saving.save_whole(self, convert)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads our checkpoints and other libraries', converted to this optimizer's formats.

        One that does not fit is refused whole.
        """
        self._refuse_in_backward("load_state_dict()")
        ordinals: dict[Tensor, int] = {}

        def convert(saved: dict[str, Any]) -> tuple[dict[Any, Any], list[dict[str, Any]]]:
            classes = [self._class_of(group) for group in self.param_groups]
            rules, fixed = [kind._rule for kind in classes], [kind._fixed for kind in classes]
            groups = loading.merge_groups(self.param_groups, saved, rules, fixed)
            options = [
                self._options_of(group).running().read(group, in_group(index))
                for index, group in enumerate(groups)
            ]
            for index, of_group in enumerate(options):
                check_agreement(options[0], of_group, in_group(index))
            states, found = loading.load_states(
                rules,
                self.param_groups,
                saved,
                lambda group, param: self._placed(param, options[group]),
                self.state,
            )
            loading.restart_lost_warmup(groups, states)
            loading.warn_of_lost_guards(self.param_groups, groups)
            ordinals.update(found)
            return states, groups

        with self._lock:
            loading.load_whole(
                self, state_dict, convert, lambda: self._stepper.ordinals.known.update(ordinals)
            )
