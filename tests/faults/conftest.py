import pytest

from tests.support.deployment import FaultInjector
from tests.support.numbered_studies import NumberedStudy


@pytest.fixture(scope="module")
def fault_injector(tmp_path_factory):
    with FaultInjector(tmp_path_factory.mktemp("faults")) as injector:
        yield injector


@pytest.fixture
def study():
    return NumberedStudy()
