"""Ranks that stay in one gloo group from test to test."""

from datetime import timedelta

import torch
import torch.distributed as dist

from tests.ranks import World


def _join(rank, size, store):
    dist.init_process_group("gloo", store.as_uri(), timedelta(seconds=90), size, rank)


def _seeded(rank, size, function, arguments):
    torch.manual_seed(0)
    function(*arguments)


class Ranks:
    """A world of each size."""

    def __init__(self, make_directory):
        self._make_directory, self.worlds = make_directory, {}

    def run(self, size, function, *arguments):
        world = self.worlds.pop(size, None)  # One that fails has been closed.
        if world is None:
            world = World(size)
            world.run(_join, self._make_directory() / "store")
        world.run(_seeded, function, arguments)
        self.worlds[size] = world
