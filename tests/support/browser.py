import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_OFFLINE = ["--disable-quic", "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@contextmanager
def opened(file, **options):
    """The page in Chromium, and a list of whatever it fetched, showed or logged."""
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=_OFFLINE) as browser:
        page, events, address = browser.new_page(**options), [], Path(file).resolve().as_uri()
        page.on("request", lambda request: request.url == address or events.append(request.url))
        for name in ("dialog", "console", "pageerror"):
            page.on(name, lambda event: events.append(event))
        page.goto(address)
        yield page, events
