"""`step_in_backward()`: the block in which backward takes the step."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

from torch import Tensor
from torch.optim import optimizer as torch_optimizer

from hoststep._optim.base import UNSCALED, BaseOptimizer
from hoststep._options import in_group, read_loss_scale
from hoststep._placement.uncompiled import uncompiled
from hoststep._step import guards
from hoststep._step.in_backward import InBackward

_HELD_BACK = (
    "step_in_backward() updated most weights only after backward, since backward could have read "
    "them through other tensors that share their memory. Let go of those: a state_dict(), views "
    "from .data or detach(), or a graph that retain_graph has kept"
)


def _overrides(optimizer: BaseOptimizer, method: str) -> bool:
    """Whether a user's subclass has its own."""
    return not getattr(type(optimizer), method).__module__.startswith("hoststep.")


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
            with self._in_parts(step) if step else self._after_backward(scale):
                yield
        finally:
            self._in_backward = False
            for group in self.param_groups:
                for param in group["params"]:
                    param.grad = None
            if self._stepper.within_block:
                self._stepper.within_block = False
                self._stepper.route_gradients(self.param_groups)
        if step:
            self._opt_called = True  # A scheduler looks for this.
            hooks = torch_optimizer._global_optimizer_post_hooks, self._optimizer_step_post_hooks
            for hook in (*hooks[1].values(), *hooks[0].values()):
                hook(self, (self,), {})
            if step.was_held_back():
                warnings.warn(_HELD_BACK, RuntimeWarning, stacklevel=3)

    @contextlib.contextmanager
    def _after_backward(self, loss_scale: float) -> Iterator[None]:
        self._stepper.within_block = True
        self._stepper.route_gradients(self.param_groups)
        yield
        self._in_backward = False
        self.step(loss_scale=loss_scale)

    @contextlib.contextmanager
    def _in_parts(self, step: InBackward) -> Iterator[None]:
        states = self.state
        try:
            step.begin()
            yield
            step.finish()
        except BaseException as error:
            step.abandon(error)
            raise
        finally:
            self.state = states
        self._in_backward = False
        self._stepper.watch_memory(states)

    def _guard(self) -> Callable[[], None]:
        """Gives a function that raises if the groups have changed since, and hides the state."""
        states, hidden = self.state, guards.HiddenState()
        names = [list(group.read) for group, _ in self._stepper.groups()]
        before = list(map(guards.snapshot, self.param_groups, names))

        def check() -> None:
            now = list(map(guards.snapshot, self.param_groups, names))
            changed = ["the list of param groups"] * (len(self.param_groups) != len(before))
            for index, (old, new) in enumerate(zip(before, now, strict=False)):
                if new != old:
                    changed += [f"{n}{in_group(index)}" for n in old if new[n] != old[n]]
            if self.state is not states and self.state is not hidden:
                changed.append("optimizer.state")
            if changed:
                raise RuntimeError(
                    f"{changed[0]} was changed inside step_in_backward(), which reads it when it "
                    "begins. Change it before or after the block."
                )
            self.state = hidden

        return check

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
            if not cause and _overrides(self, "step") and not _overrides(self, "step_in_backward"):
                raise RuntimeError(
                    f"step_in_backward() would leave out {type(self).__name__}'s own step(); "
                    "override step_in_backward() too, or call backward() and then step()"
                )
            step = None
            if not cause:
                step = InBackward(stepper, self.state, loss_scale, self._guard())
            self._in_backward = True
            return step
