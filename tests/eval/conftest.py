import functools

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def saved_draft(target, tmp_path_factory):
    """Gives the folder of a briefly trained draft, by its name in `tiny.RECIPES`. Each is trained once."""

    @functools.cache
    def train(name):
        folder = tmp_path_factory.mktemp(name)
        tiny.trained(target, tiny.RECIPES[name], max_steps=20).drafter.save(folder)
        return str(folder)

    return train
