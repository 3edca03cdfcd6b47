import pytest

from tests.ranks import Ranks


@pytest.fixture(scope="package")
def on_ranks():
    """`on_ranks(world, fn, *args)`, on processes that serve many tests."""
    pools = {}

    def run(world, fn, *args):
        if world not in pools or pools[world].closed:
            pools[world] = Ranks(world)
        return pools[world].run(fn, *args)

    yield run
    for pool in pools.values():
        pool.close()
