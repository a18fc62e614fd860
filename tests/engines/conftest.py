from contextlib import ExitStack
from functools import cache

import pytest

from tests.engines.asking import Reader


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda engine: Reader(engine, stack, tmp_path_factory.mktemp(engine)))
