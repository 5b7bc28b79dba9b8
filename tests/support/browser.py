"""A headless Chromium that can resolve no host but loopback."""

import contextlib
import shutil


@contextlib.contextmanager
def open_browser_page(width=1400, height=900):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        flags = ["--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--disable-quic"]
        with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser:
            yield browser.new_page(viewport={"width": width, "height": height})
