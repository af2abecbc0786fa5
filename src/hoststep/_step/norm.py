"""The Map and the Combine that clipping puts in front of any rule: the norm of all gradients."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hoststep._backends import Row, Work, launch
from hoststep._kernels.around import norm_kernel, square_sum_kernel
from hoststep._kernels.update import FACTORS
from hoststep._placement import collectives
from hoststep._placement.binding import bind
from hoststep._placement.shards import Split

_HOST = torch.device("cpu")


def is_measured(options: Mapping[str, Any]) -> bool:
    return options["max_grad_norm"] is not None or options["skip_nonfinite"]


def norm_row(grad: Tensor) -> Row:
    kernel = square_sum_kernel(grad.dtype)
    return bind(kernel, [grad, *[None] * len(kernel.results)])


class _OnDevice:
    """Each gradient's sums, and the norm and FACTORS that come of them."""

    @torch.inference_mode(False)
    def __init__(self, device: torch.device) -> None:
        self.outcome = torch.ones(1 + len(FACTORS), dtype=torch.float64, device=device)
        self.count = -1

    @torch.inference_mode(False)
    def resize(self, count: int) -> None:
        self.count = -1  # In case of an interrupt.
        columns = self.outcome.new_zeros(len(norm_kernel().buffers), count)
        self.sums, self._first = columns[:2], columns[2:, 0]
        self.address, self.row = columns.data_ptr(), bind(norm_kernel(), list(columns))
        self.count = count

    def conclude(self, *scalars: float) -> None:
        self.row.scalars[0], self.row.scalars[1], self.row.scalars[2] = scalars
        launch([self.row], Work.KERNELS)
        self.outcome.copy_(self._first)


class Norm:
    """Every device that updates a weight works the norm out, so none waits for the host."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, _OnDevice] = {}
        self.outcome: Tensor | None = None
        """The last norm and FACTORS, on the host if it has taken part."""
        self._wide = False

    def _on(self, device: torch.device) -> _OnDevice:
        if device not in self._devices:
            self._devices[device] = _OnDevice(device)
        return self._devices[device]

    def factors(self, device: torch.device) -> dict[str, Tensor]:
        """For an update's kernel. They stay where they are."""
        outcome = self._on(device).outcome
        return {buffer.name: outcome[place] for place, buffer in enumerate(FACTORS, 1)}

    def measure(
        self,
        rows: Mapping[int, Row],
        count: int,
        splits: Mapping[Split, Sequence[int]] = {},
        known: Callable[[], Mapping[int, float]] = dict,
        loss_scale: float = 1.0,
        limit: float | None = None,
        skips: bool = False,
    ) -> Tensor:
        """`rows` and `splits` go by position among `count` weights. One with no row counts as zero.

        `known` waits for the gradients that are on their way to the host, and gives the sums of
        those that come with one.
        """
        by_device: dict[torch.device, dict[int, Row]] = {}
        for position, row in rows.items():
            by_device.setdefault(row.device, {})[position] = row
        used, self._wide = [], False
        for device in sorted(by_device or [_HOST], key=_HOST.__eq__):  # The host's work comes last.
            used.append(on_device := self._on(device))
            if on_device.count != max(count, 1):
                on_device.resize(max(count, 1))
            on_device.sums.zero_()
            given, listed, start = known() if device == _HOST else {}, [], on_device.address
            for position, row in by_device.get(device, {}).items():
                row.addresses[1] = start + 8 * position
                if len(row.addresses) > 2:
                    row.addresses[2], self._wide = start + 8 * (count + position), True
                elif position in given:
                    on_device.sums[0, position] = given[position]
                    continue
                listed.append(row)
            launch(listed, Work.KERNELS)
        sums = used[-1].sums
        for other in used[:-1]:  # Each position is zero on all devices but one.
            sums += other.sums.to(sums.device)
        if [len(at) for at in splits.values()] == [count]:  # Indexing would wait for a GPU.
            collectives.combine([collectives.Part(sums, *next(iter(splits)))])
        elif splits:
            parts = [collectives.Part(sums[:, at], *split) for split, at in splits.items()]
            collectives.combine(parts)
            for at, part in zip(splits.values(), parts, strict=True):
                sums[:, at] = part.tensor
        used[-1].conclude(loss_scale, math.inf if limit is None else limit, skips)
        self.outcome = used[-1].outcome
        for other in used[:-1]:
            other.outcome.copy_(self.outcome)
        return self.outcome

    def value(self) -> Tensor | None:
        if self.outcome is None:
            return None
        norm = self.outcome[0].item()
        wide = self._wide or torch.finfo(torch.float32).max < norm < math.inf
        return torch.tensor(norm, dtype=torch.float64 if wide else torch.float32, device="cpu")

    def is_on_host(self) -> bool:
        return self.outcome is None or self.outcome.is_cpu

    def verdict(self) -> Callable[[], bool]:
        """Whether the step proceeds. Asking waits for the norm, and for no work queued after it."""
        assert self.outcome is not None
        if self.outcome.is_cpu:
            proceeds = bool(self.outcome.tolist()[-1])
            return lambda: proceeds
        copy, device = self.outcome[-1].to("cpu", non_blocking=True), self.outcome.device
        event = getattr(torch, device.type).current_stream(device).record_event()
        return lambda: event.synchronize() or bool(copy.item())
