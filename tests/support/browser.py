import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
_OFFLINE = [
    "--disable-quic",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_DISABLED = [
    # The address bar's hidden pages, a spare process and a new frame for each page take half of the browser's time.
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "WebUIOmniboxFullPopup", "InitialWebUI", "PreloadTopChromeWebUI"),
    *("SpareRendererForSitePerProcess", "RenderDocument"),
    # Our list replaces Playwright's, which has these.
    *("AvoidUnnecessaryBeforeUnloadCheckSync", "AvoidCorsURLLoaderRestartOnRedirect", "DestroyProfileOnBrowserClose"),
    *("PaintHolding", "HttpsUpgrades", "HttpsFirstBalancedModeAutoEnable", "ThirdPartyStoragePartitioning"),
    *("AimEnabled", "LensOverlay", "MediaRouter", "NetworkTimeServiceQuerying", "OptimizationHints"),
    "PreconnectToSearch",
]
_FLAGS = [*_OFFLINE, f"--disable-features={','.join(_DISABLED)}"]
_BUSY = "#loading, .undrawn, figure:not([hidden]) .plot:empty, [data-busy], #state[data-follow=whole]"


@contextmanager
def chromium():
    with sync_playwright() as driver, driver.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser:
        yield browser


def watched(page, is_allowed):
    """Return a list that gets whatever else the page fetches, and whatever it shows or logs."""
    events = []
    page.on("request", lambda request: is_allowed(request.url) or events.append(request.url))
    for name in ("dialog", "console", "pageerror"):
        page.on(name, lambda event: events.append(event))
    return events


def settled(page):
    """Wait until one of the viewer's pages has all of its parts."""
    page.locator("#state").wait_for(state="attached")
    page.locator(_BUSY).first.wait_for(state="detached", timeout=120_000)
    return page


@contextmanager
def opened(browser, file, **options):
    """The page in Chromium, and a list of whatever it fetched, showed or logged."""
    with browser.new_page(**options) as page:
        address = Path(file).resolve().as_uri()
        events = watched(page, address.__eq__)
        page.goto(address)
        yield page, events
