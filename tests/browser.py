"""Headless Chromium, which opens local pages and nothing else."""

import os
import shutil

from selenium import webdriver

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server --hide-scrollbars"
)


def is_installed():
    return bool(shutil.which("chromium") and shutil.which("chromedriver"))


def start():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in *FLAGS.split(), "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost":
        options.add_argument(flag)
    if os.geteuid() == 0:  # Chromium's sandbox refuses to run as root.
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def show(driver, path, fragment="", *, width=1200, scheme="light", media="screen", scripts=True):
    """Load a file afresh, from file://."""
    driver.get("about:blank")  # Otherwise, a new fragment would not load the page again.
    screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
    driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    colours = [{"name": "prefers-color-scheme", "value": scheme}]
    driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": media, "features": colours})
    driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
    driver.get(path.resolve().as_uri() + fragment)
