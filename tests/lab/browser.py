"""Headless Chromium, for pages on the local disk."""

import json
import os
import shutil

from tests.lab.workspace import lacking, require

_OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-default-apps",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)
# Pages of the browser's own, and spare processes and frames, which double the cost of a test.
_UNUSED_FEATURES = (
    *("WebUIOmniboxPopup", "WebUIOmniboxAimPopup", "PreloadTopChromeWebUI", "InitialWebUI"),
    *("RenderDocument", "BackForwardCache", "SpareRendererForSitePerProcess"),
)


def _start_chromium(profile):
    require("chromium", "chromedriver")
    try:
        from selenium import webdriver
    except ImportError:
        lacking("selenium")
    options = webdriver.ChromeOptions()
    # With both paths given, Selenium looks for no browser or driver to download.
    options.binary_location = shutil.which("chromium")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    flags = ["--headless", "--disable-gpu", "--disable-dev-shm-usage", f"--user-data-dir={profile}"]
    if os.geteuid() == 0:  # the sandbox refuses to run as root
        flags.append("--no-sandbox")
    for flag in (*flags, *_OFFLINE, f"--disable-features={','.join(_UNUSED_FEATURES)}"):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    return webdriver.Chrome(options, service)


class Browser:
    """Elements are named by CSS selectors."""

    def __init__(self, profile):
        self.driver = _start_chromium(profile)
        self.driver.get("about:blank")

    def close(self):
        self.driver.quit()

    def open(self, path, *, scheme="light", width=1280, height=900, scripts=True):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", media)
        self.driver.execute_cdp_cmd("Emulation.setScriptExecutionDisabled", {"value": not scripts})
        self.requests()
        self.driver.get(path.as_uri())

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def each(self, selector, expression):
        """The value of a JavaScript expression for each element `e`."""
        script = f"return [...document.querySelectorAll(arguments[0])].map(e => {expression})"
        return self.run(script, selector)

    def texts(self, selector):
        return self.each(selector, "e.textContent")

    def boxes(self, selector):
        return self.each(selector, "e.getBoundingClientRect().toJSON()")

    def visible(self, selector):
        return self.find(selector).is_displayed()

    def click(self, selector):
        element = self.find(selector)
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        element.click()

    def click_at(self, selector, x, y):
        """`x` and `y` count from the element's centre."""
        from selenium.webdriver import ActionChains

        element = self.find(selector)
        self.run("arguments[0].scrollIntoView({block: 'center'})", element)
        actions = ActionChains(self.driver, duration=0)
        actions.move_to_element_with_offset(element, x, y).click().perform()

    def choose(self, selector, label):
        from selenium.webdriver.support.select import Select

        Select(self.find(selector)).select_by_visible_text(label)

    def press(self, keys):
        """Type into whatever has the focus. "^a" stands for Ctrl+A."""
        from selenium.webdriver import Keys

        keys = keys.replace("^", Keys.CONTROL)
        self.driver.switch_to.active_element.send_keys(keys)

    def fill(self, selector, text):
        self.click(selector)
        self.press("^a")
        self.press(text)

    def complaints(self):
        """What the console has shown since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]

    def requests(self):
        """The addresses asked for since the last call."""
        log = self.driver.get_log("performance")
        events = (json.loads(entry["message"])["message"] for entry in log)
        sent = (event for event in events if event["method"] == "Network.requestWillBeSent")
        return [event["params"]["request"]["url"] for event in sent]
