import httpx
import pytest

from app.api.auth import COOKIE_NAME
from tests.support.browser import launch_chromium, open_monitored_page
from tests.support.dashboard_data import PACS_URL, DashboardData
from tests.support.gateway import LocalGateway
from tests.support.service import ADMIN_TOKEN, NO_KEEP_ALIVE


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gateway")
    with LocalGateway(directory, destinations=PACS_URL, max_upload_bytes=2**20) as local_gateway:
        yield local_gateway


@pytest.fixture
def dashboard_data(gateway):
    return DashboardData(gateway)


@pytest.fixture
def anonymous_client(gateway):
    """An unauthenticated HTTP client that sends a browser's headers."""
    headers = {"Accept": "text/html", "Sec-Fetch-Site": "same-origin"}
    with httpx.Client(
        base_url=gateway.url, headers=headers, trust_env=False, timeout=120, limits=NO_KEEP_ALIVE
    ) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture
def page(browser, gateway):
    """A browser page that is signed in as an administrator."""
    with open_monitored_page(browser, gateway.url, timezone_id="Asia/Tokyo") as browser_page:
        browser_page.context.add_cookies([{"name": COOKIE_NAME, "value": ADMIN_TOKEN, "url": gateway.url}])
        yield browser_page
