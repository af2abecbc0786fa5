"""One param group's options, as its slots' formulas and the probe see them."""

import ctypes
from array import array
from collections.abc import Iterable, Mapping
from operator import is_
from typing import Any, cast

import torch

from hoststep._backends.words import start_of
from hoststep._kernels import Rule, form_of, noise_scalars, numbers_in, numbers_of
from hoststep._options import WHOLE, Options, Within, read_option
from hoststep._probe.records import ANYTHING, NEVER, GroupRecord, OptionRecord, Verdict

_ABSENT, _UNREAD = object(), object()
_IMMUTABLE = {float, int, bool, str, type(None), type, torch.dtype}


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))


def shared_states(rule: Rule) -> list[str]:
    """The states that stand in the param groups, each as one float."""
    return [name for name, state in rule.states.items() if state.per in ("optimizer", "group")]


class Group:
    """A rule and its options. If more than a number changes, its slots need a new group.

    The probe copies a float that a scheduler has set, so Python reads only other changes.
    """

    def __init__(self, rule: Rule, spec: Options, group: Mapping[str, Any], where: str) -> None:
        self.rule, self._spec = rule, spec
        self.read = spec.read(group, where)
        """The options as Python last found them."""
        numbers = numbers_of(self.read)
        numbers |= noise_scalars(self.read["seed"], 0)
        self.names = tuple(
            f"state.{name}" if name in shared_states(rule) else name for name in numbers
        )
        """Those of the numbers, as formulas know them."""
        self.numbers = array("d", numbers.values())
        self._places = {name: place for place, name in enumerate(numbers)}
        self._float_options = {name: at for name, at in self._places.items() if name in self.read}
        self._switches: set[str] = set()
        self._seen = dict.fromkeys(self.read, _UNREAD)
        """The objects that were read. The probe knows them by address, so they must live."""
        self._keys: list[Any] = []
        self._record = GroupRecord()
        self.address = ctypes.addressof(self._record)
        self.refresh(group, where)

    @property
    def changed(self) -> bool:
        return bool(self._record.changed)

    def accept(self) -> None:
        self._record.changed = 0

    def _mark_changed(self) -> None:
        self._record.changed = Verdict.REREAD

    def current(self) -> dict[str, Any]:
        """The options of this step, with the floats that the probe has copied."""
        return self.read | {name: self.numbers[at] for name, at in self._float_options.items()}

    def named_numbers(self) -> dict[str, float]:
        return dict(zip(self.names, self.numbers, strict=True))

    def add_switches(self, names: Iterable[str]) -> None:
        """These numbers decide which state there is, by being zero or not, so Python reads them."""
        for name in set(names) - self._switches:
            self._mark_changed()
            self.read[name], self._seen[name] = self.current()[name], _UNREAD
            self._switches.add(name)

    def refresh(self, group: Mapping[str, Any], where: str) -> bool:
        """Reads what has changed. False if that is more than numbers."""
        self._mark_changed()
        keys = list(dict.keys(cast(dict[str, Any], group)))
        if len(keys) != len(self._keys) or not all(map(is_, keys, self._keys)):
            self._expect(keys)
        for name, seen in self._seen.items():
            found = group.get(name, _ABSENT)
            if found is seen:
                continue
            given = self._spec.defaults[name] if found is _ABSENT else found
            value = read_option(name, given, self._spec.readers[name], where)
            if self._needs_another_kernel(name, value):
                return False
            self._seen[name], self.read[name] = _UNREAD, value  # In case of an interrupt.
            for part, number in numbers_in(name, value):
                self.numbers[self._places[part]] = number
            if found is not _ABSENT:
                self._watch(name, found)
            self._seen[name] = found if _is_immutable(given) else _UNREAD
        for name, at in self._float_options.items():  # The probe may have left another float.
            self.numbers[at] = self.read[name]
        return True

    def _expect(self, keys: list[Any]) -> None:
        """The probe walks the dict in its own order, which is quicker than looking options up."""
        self._keys, self._record.option_count = [], 0  # In case of an interrupt.
        self._seen = dict.fromkeys(self.read, _UNREAD)
        watches = (OptionRecord(key=id(key), expected=ANYTHING) for key in keys)
        self._watches = (OptionRecord * len(keys))(*watches)
        self._record.options = ctypes.addressof(self._watches)
        self._keys, self._record.option_count = keys, len(keys)

    def _needs_another_kernel(self, name: str, value: Any) -> bool:
        old = self.read[name]
        switched = name in self._switches and bool(value) != bool(old)
        return switched or form_of(value) != form_of(old)

    def _watch(self, name: str, found: Any) -> None:
        """Tells the probe which object to expect, and which floats it may take in its place."""
        index, limits = self._keys.index(name), self._spec.readers[name]
        expected = id(found) if _is_immutable(found) else NEVER
        watch = OptionRecord(key=id(self._keys[index]), expected=expected)
        if isinstance(limits, Within) and name not in self._switches and name not in WHOLE:
            watch.number = start_of(self.numbers) + 8 * self._places[name]
            watch.expected_number, watch.low, watch.high = self.read[name], limits.low, limits.high
        self._watches[index] = watch
