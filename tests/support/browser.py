"""Playwright helpers for the system's Chromium, with background networking disabled."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.programs import find_program

BROWSER_TIMEOUT_MS = 240_000
LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_chromium():
    """Launch Chromium. Use at most module scope: Playwright occupies the thread's event loop."""
    executable = find_program("chromium")
    expect.set_options(timeout=BROWSER_TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS)


@contextmanager
def open_monitored_page(browser, url, **options):
    """Yield a page, and fail on a script error, a CSP violation or a request outside `url`."""
    errors = []
    with browser.new_context(base_url=url, viewport=LAPTOP_VIEWPORT, **options) as context:
        context.set_default_timeout(BROWSER_TIMEOUT_MS)
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith((url, "data:")) or errors.append(request))
        yield page
    assert not errors
