import pytest

from mdfe.device.detection import detect_hardware
from mdfe.training.loader import DeviceData


@pytest.fixture
def device_data(demo, cache):
    return DeviceData(demo, detect_hardware("cpu"), cache, thread_count=1)
