import pytest

from tests.engines.pool import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    pool = Ranks(lambda: tmp_path_factory.mktemp("ranks"))
    yield pool
    for world in pool.worlds.values():
        world.close()
