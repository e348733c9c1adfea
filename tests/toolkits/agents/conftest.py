import pytest

from tests.toolkits.agents.support import Coder


@pytest.fixture
def coder(home):
    coder = Coder(home)
    coder.set_up()
    return coder
