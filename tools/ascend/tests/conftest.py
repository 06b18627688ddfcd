import itertools

import pytest

from tools.ascend.tests.device import Device

# A lost device stays lost, so each test that loses one takes another.
spare_devices = itertools.count(2)


@pytest.fixture
def device():
    opened = Device(0)
    yield opened
    opened.close()


@pytest.fixture
def spare():
    opened = Device(next(spare_devices))
    yield opened
    opened.close()
