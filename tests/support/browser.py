"""Headless Chromium, driven over its debugging pipe."""

import base64
import gzip
import json
import os
import re
import subprocess
from contextlib import contextmanager

CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--hide-scrollbars", "--remote-debugging-pipe"),
    *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
]
VIRTUAL_KEY_CODES = {"Tab": 9, "Enter": 13, "ArrowDown": 40}
PIPE_REDIRECT_SCRIPT = 'exec "$@" 3<&0 4>&1 >/dev/null 2>&1'  # Chromium reads descriptor 3 and writes 4


class BrowserTab:
    def __init__(self, process):
        self.process = process
        self.events = []
        self.session = {}
        target = self.send_command("Target.createTarget", url="about:blank")
        self.session = self.send_command("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Log", "Runtime", "Network"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while "id" not in (response := self._read_message()):
            self.events.append(response)
        assert "result" in response, response
        return response["result"]

    def open_page(self, path, *, view="", width=1200, scheme="light", media="screen"):
        self.send_command(
            "Emulation.setDeviceMetricsOverride", width=width, height=900, deviceScaleFactor=1, mobile=False
        )
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.send_command("Emulation.setEmulatedMedia", media=media, features=features)
        self.load_page("Page.navigate", url="about:blank")  # changing only the URL fragment would not reload
        self.load_page("Page.navigate", url=f"{path.as_uri()}#{view}".removesuffix("#"))

    def load_page(self, method, **params):
        """Send a navigation command, and wait until the page has loaded and decompressed its row lists."""
        self.events.clear()
        self.send_command(method, **params)
        while not self.get_events("Page.loadEventFired"):
            self.events.append(self._read_message())
        self.evaluate_js("typeof explorers == 'object' && explorers.then(() => 0)")

    def click(self, selector):
        self.evaluate_js(f"document.querySelector({json.dumps(selector)}).click()")

    def press_keys(self, *keys, until="false"):
        """Press `keys` in order, stopping early once the JavaScript expression `until` is true."""
        for key in keys:
            if self.evaluate_js(until):
                break
            text = "\r" if key == "Enter" else ""
            for phase in ("keyDown", "keyUp"):
                self.send_command(
                    "Input.dispatchKeyEvent",
                    type=phase,
                    key=key,
                    text=text,
                    windowsVirtualKeyCode=VIRTUAL_KEY_CODES[key],
                )

    def evaluate_js(self, expression):
        response = self.send_command("Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True)
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_events(self, *methods):
        """Return the parameters of the events named `methods` since the page was loaded."""
        return [event["params"] for event in self.events if event["method"] in methods]

    def _read_message(self):
        message = bytearray()
        while (byte := self.process.stdout.read(1)) != b"\0":
            assert byte, "Chromium closed its debugging pipe"
            message += byte
        return json.loads(message)


def extract_listed_addresses(page):
    """Return the addresses in the row lists of the HTML `page`, without a browser."""
    payloads = (json.loads(gzip.decompress(base64.b64decode(data))) for data in re.findall('data-rows="(.*?)"', page))
    return [text for payload in payloads for _, _, text, *_ in payload["cases"]]


@contextmanager
def launch_chromium(executable, profile_directory):
    flags = [*CHROMIUM_FLAGS, f"--user-data-dir={profile_directory}"]
    command = ["sh", "-c", PIPE_REDIRECT_SCRIPT, "sh", executable, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield BrowserTab(process)
        finally:
            process.terminate()
