"""One param group's options, as its slots' formulas and the probe see them."""

from array import array
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from hoststep._backends.words import start_of, words
from hoststep._kernels import form_of, noise_scalars, numbers_in
from hoststep._step.options import WHOLE, Options, Within, read_option
from hoststep._step.probe.records import NEVER, GroupField, OptionField, Verdict

_ABSENT, _UNREAD = object(), object()
_IMMUTABLE = {float, int, bool, str, type(None), torch.dtype}


def _is_immutable(value: Any) -> bool:
    return type(value) in _IMMUTABLE or (type(value) is tuple and all(map(_is_immutable, value)))


def parameter_name(group: Mapping[str, Any], group_index: int, position: int) -> str:
    names = group.get("param_names", ())
    if len(names) == len(group["params"]):
        return f"parameter {names[position]!r}"
    return f"parameter {position} of group {group_index}"


class Group:
    """Its numbers may change. If anything else does, slots need another kernel and a new group.

    The probe copies a float that a scheduler has set, so Python reads only other changes.
    """

    def __init__(self, spec: Options, group: Mapping[str, Any], where: str) -> None:
        self._spec = spec
        self.read = spec.read(group, where)
        """As Python last found them."""
        numbers = dict(pair for item in self.read.items() for pair in numbers_in(*item))
        numbers |= noise_scalars(self.read["seed"], 0)
        self.names, self.numbers = tuple(numbers), array("d", numbers.values())
        self._places = {name: place for place, name in enumerate(self.names)}
        self._switches: set[str] = set()
        self._seen = dict.fromkeys(self.read, _UNREAD)
        self._watches = words(len(OptionField) * len(self.read))
        self._record = array("Q", (start_of(self._watches), len(self.read), Verdict.REREAD))
        self.address = start_of(self._record)
        self.refresh(group, where)

    @property
    def changed(self) -> bool:
        return bool(self._record[GroupField.CHANGED])

    def accept(self) -> None:
        self._record[GroupField.CHANGED] = 0

    def current(self) -> dict[str, Any]:
        """The options of this step."""
        return self.read | {n: self.numbers[p] for n, p in self._places.items() if n in self.read}

    def add_switches(self, names: Iterable[str]) -> None:
        """These numbers decide which state there is, by being zero or not."""
        for name in set(names) - self._switches:
            self._record[GroupField.CHANGED] = Verdict.REREAD
            self.read[name], self._seen[name] = self.current()[name], _UNREAD
            self._switches.add(name)

    def refresh(self, group: Mapping[str, Any], where: str) -> bool:
        """Reads what has changed. False if that is more than numbers."""
        self._record[GroupField.CHANGED] = Verdict.REREAD
        for index, (name, seen) in enumerate(self._seen.items()):
            value = group.get(name, _ABSENT)
            if value is not seen:
                given = self._spec.defaults[name] if value is _ABSENT else value
                new, old = (
                    read_option(name, given, self._spec.readers[name], where),
                    self.read[name],
                )
                if form_of(new) != form_of(old) or (
                    name in self._switches and bool(new) != bool(old)
                ):
                    return False
                self._seen[name], self.read[name] = _UNREAD, new
                self._watch(index, name, value)
                self._seen[name] = value if _is_immutable(given) else _UNREAD
        for (
            name,
            place,
        ) in self._places.items():  # The probe may have stopped before it put them back.
            if name in self.read:
                self.numbers[place] = self.read[name]
        return True

    def _watch(self, index: int, name: str, value: Any) -> None:
        for part, number in numbers_in(name, self.read[name]):
            self.numbers[self._places[part]] = number
        first = index * len(OptionField)
        expected = 0 if value is _ABSENT else id(value) if _is_immutable(value) else NEVER
        limits, place = self._spec.readers[name], 0
        if isinstance(limits, Within) and name not in self._switches and name not in WHOLE:
            place = start_of(self.numbers) + 8 * self._places[name]
            as_words = array("Q", bytes(array("d", (self.read[name], limits.low, limits.high))))
            self._watches[first + OptionField.EXPECTED_NUMBER : first + len(OptionField)] = as_words
        self._watches[first : first + OptionField.EXPECTED_NUMBER] = array(
            "Q", (id(name), expected, place)
        )
