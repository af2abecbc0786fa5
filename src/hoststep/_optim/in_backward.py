"""`step_in_backward()`: the block in which backward takes the step."""

import contextlib
from collections.abc import Iterator

from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from hoststep._optim.base import UNSCALED, BaseOptimizer
from hoststep._options import (
    read_loss_scale,
)
from hoststep._placement.uncompiled import uncompiled
from hoststep._step.in_backward import InBackward


class SteppingInBackward(BaseOptimizer):
    @contextlib.contextmanager
    def step_in_backward(self, *, loss_scale: float | Tensor = UNSCALED) -> Iterator[None]:
        """Updates each weight as the block's backward finishes its gradient, and frees that.

        The result has the bits of `backward()`, `step()` and `zero_grad()`. If the block raises,
        the gradients are dropped too, and the error says whether any weight was updated.
        """
        scale = read_loss_scale(loss_scale)
        step = self._begin_in_backward(scale)
        try:
            self._stepper.route_gradients(self.param_groups)
            if step:
                step.begin()  # Its hooks come after those that release gradients.
            yield
            if step:
                step.finish()
            else:
                self._in_backward = False
                self.step(loss_scale=scale)
        except BaseException as error:
            if step:
                step.abandon(error)
            raise
        finally:
            self._in_backward = self._stepper.within_block = False
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = None
            self._stepper.route_gradients(self.param_groups)
        if step:
            self._opt_called = True  # A scheduler looks for this.
            hooks = torch_optimizer._global_optimizer_post_hooks, self._optimizer_step_post_hooks
            for hook in (*hooks[1].values(), *hooks[0].values()):
                hook(self, (self,), {})

    @uncompiled
    def _begin_in_backward(self, loss_scale: float) -> InBackward | None:
        """None if the gradients wait on the host for a norm, and an ordinary step follows."""
        with self._lock:
            self._refuse_under_average("step_in_backward()")
            stepper = self._stepper
            stepper.read_groups(self.param_groups, self.state)
            cause = stepper.why_all_gradients(self.state)
            if cause and not any(group.read["offload"] for group, _ in stepper.groups()):
                raise ValueError(
                    f"{cause} of every gradient before the first update, and "
                    "step_in_backward() would have freed them. Pass offload=True, so that they "
                    "wait on the host, or call backward() and then step()"
                )
            hooked = self._optimizer_step_pre_hooks or torch_optimizer._global_optimizer_pre_hooks
            if hooked and not cause:
                raise RuntimeError(
                    "a step pre-hook expects every gradient, and under step_in_backward() they "
                    "never exist together; remove it, or call backward() and then step()"
                )
            step = None if cause else InBackward(stepper, self.state, loss_scale)
            self._in_backward = stepper.within_block = True
            return step
