"""Picks a few points of each grid of test cases, so that a quick run still meets every value."""

from collections import Counter, defaultdict

LARGEST_WHOLE_GRID = 8


def _point(item):
    """A value for each axis: a `parametrize` mark, with all its names, or a fixture.

    So a list of cases that someone chose is one axis, and loses none of them.
    """
    left = {name: id(value) for name, value in item.callspec.params.items()}
    point = []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0] if mark.args else mark.kwargs["argnames"]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        point.append(tuple((name, left.pop(name)) for name in names))
    return *point, *left.items()


def covering(points):
    """Some of `points` that have every value between them, each used about equally often."""
    uses, left = Counter(), {value for point in points for value in point}
    chosen = set()
    while left:
        best = max(points, key=lambda p: (len(left.intersection(p)), -sum(uses[v] for v in p)))
        chosen.add(best)
        uses.update(best)
        left.difference_update(best)
    return chosen


def redundant(items):
    """A case that needs a GPU may skip, so it cannot stand for another."""
    grids = defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not item.get_closest_marker("gpu"):
            grids[item.parent, item.originalname].append(item)
    found = set()
    for grid in grids.values():
        if len(grid) > LARGEST_WHOLE_GRID:
            points = list(map(_point, grid))
            kept = covering(points)
            found.update(
                item for item, point in zip(grid, points, strict=True) if point not in kept
            )
    return found
