import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="package")
def pool():
    """It ends with this folder's tests, since each group that they leave behind wakes a hundred times a second."""
    worlds = {}
    yield worlds
    for ranks in worlds.values():
        ranks.close()


@pytest.fixture
def on_ranks(pool):
    """Runs a function on ranks that are kept between tests."""

    def run(function, *args, world=2):
        if world not in pool or pool[world].closed:
            pool[world] = Ranks(world)
        return pool[world].run(function, *args)

    return run
