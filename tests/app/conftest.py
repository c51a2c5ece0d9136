import pytest

from tests.support.gateway import LocalGateway
from tests.support.images import create_uid
from tests.support.tls import certificate  # noqa: F401


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """A gateway shared by a module's tests, each of which uses a separate study."""
    with LocalGateway(tmp_path_factory.mktemp("gateway")) as local_gateway:
        yield local_gateway


@pytest.fixture
def uid():
    return create_uid()
