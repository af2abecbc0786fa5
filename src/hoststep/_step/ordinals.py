"""The number that gives each weight its own rounding noise."""

from collections.abc import Container

from torch import Tensor


class Ordinals:
    """A checkpoint has them in its state. Live state does not, as users' loops index all of it."""

    def __init__(self, known: dict[Tensor, int]) -> None:
        self.known = known
        self._taken: set[int] | None = None

    def retain(self, with_state: Container[Tensor]) -> None:
        """Called before a step's first claim. Forgets weights whose state is gone."""
        self.known = {
            param: ordinal for param, ordinal in self.known.items() if param in with_state
        }
        self._taken = None

    def claim(self, param: Tensor, position: int) -> int:
        """A new weight gets its position, or the next number that no other has."""
        if param not in self.known:
            if self._taken is None:
                self._taken = set(self.known.values())
            while position in self._taken:
                position += 1
            self._taken.add(position)
            self.known[param] = position
        return self.known[param]
