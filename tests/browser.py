"""Headless Chromium, which opens local pages and nothing else."""

import itertools
import os
import shutil

from selenium import webdriver

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --hide-scrollbars "
    # These spare the tests processes and work that no page needs.
    "--disable-extensions --disable-software-rasterizer "
    "--disable-features=BackForwardCache,SpareRendererForSitePerProcess,RenderDocument,"
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,WebUIReloadButton"
)
ONLY_LOOPBACK = "MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1"
_loads = itertools.count()


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in *FLAGS.split(), f"--host-resolver-rules={ONLY_LOOPBACK}":
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium's sandbox refuses to run as root.
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def show(driver, path, fragment="", *, width=1200, scheme="light", media="screen", scripts=True):
    """Load a file afresh from file://, or a loopback server's address."""
    screen = {"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    colours = [{"name": "prefers-color-scheme", "value": scheme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media, "features": colours})
    driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
    if isinstance(path, str):
        driver.get(path)
        return
    # The query makes each address new. A change of fragment alone would not load the page again.
    driver.get(f"{path.resolve().as_uri()}?{next(_loads)}{fragment}")
