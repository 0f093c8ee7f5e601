"""Uses the server's page in headless Chromium: page.py NIBMUL GRANITE.gguf SCREENSHOT.png"""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from harness import metric, serving
from reciter import write_reciter
from selenium.webdriver import Chrome, ChromeOptions, ChromeService, Keys
from selenium.webdriver.remote.webelement import WebElement
from selenium.webdriver.support.wait import WebDriverWait

TEMPLATE = "{# <think> #}{% for m in messages %}{{ m.content }}{% endfor %}<|go|>"
MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>é</b> &amp;"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
]


class Page:
    def __init__(self, browser: Chrome, address: str) -> None:
        self.browser = browser
        browser.get(address)

    def all(self, selector: str) -> list[WebElement]:
        return list(self.browser.find_elements("css selector", selector))

    def last(self, selector: str) -> WebElement:
        return self.all(selector)[-1]

    def wait(self, condition: Callable[[], object]) -> None:
        WebDriverWait(self.browser, 300, 0.1).until(lambda _: condition())

    def wait_for_text(self, selector: str, pattern: str) -> None:
        self.wait(lambda: any(re.search(pattern, it.text) for it in self.all(selector)))

    def send(self, text: str) -> None:
        self.last("#text").send_keys(text, Keys.ENTER)

    def ask(self, text: str) -> None:
        self.send(text)
        self.wait_for_text("#send", "Send")


def check_recital(browser: Chrome, nibmul: str, folder: Path) -> None:
    model = folder / "<i>model.gguf"
    script = ["<|go|>", "<think>", "<u>Hm.</u>", "</think>", MARKUP[:9], MARKUP[9:]]
    write_reciter(model, TEMPLATE, [script])
    with serving(nibmul, str(model), "--api-key", "sécret", "--ctx", "200", "--temp", "0") as url:
        page = Page(browser, url)
        page.wait_for_text("#why", "needs its API key")
        page.last("#key").send_keys("wrong", Keys.ENTER)
        page.wait_for_text("#why", "is wrong")
        page.last("#key").send_keys("sécret", Keys.ENTER)
        page.wait_for_text("#model", "^<i>model$")

        page.ask("<s>hi</s>")
        assert (page.last(".user").text, page.last(".content").text) == ("<s>hi</s>", MARKUP)
        assert not page.last(".reasoning").is_displayed(), "the reasoning is not folded away"
        page.last("summary").click()
        assert page.last(".reasoning").text == "<u>Hm.</u>"
        assert not page.all("img, b, i, s, u") and browser.title == "<i>model"

        page.ask("x" * 160)
        assert "forgotten" in page.last(".note").text and page.last(".content").text == MARKUP
        page.ask("y" * 210)
        assert "context holds 200" in page.last("#log .error").text
        assert page.last("#text").get_property("value") == "y" * 210, "the message was lost"
        assert not page.last("#experts").is_displayed()
    page.wait_for_text("#trouble", "No live figures")


def check_granite(browser: Chrome, nibmul: str, granite: str, screenshot: str) -> None:
    with serving(nibmul, granite, "--memory", "384M", "--temp", "0") as url:
        page = Page(browser, url)
        page.wait_for_text("#count-d", "^Disk 768$")
        page.ask("My name is Ada. Say hello in one sentence.")
        page.ask("What is my name?")
        assert "Ada" in page.last(".content").text

        page.send("Write a very long story about a lighthouse.")
        page.wait(lambda: len(page.last(".content").text) > 300)
        assert "1 running" in page.last("#activity").text, "the answer did not stream"
        held, budget = map(int, re.findall(r"\d+", page.last("#memory").text))
        ram, disk = (int(page.last(f"#count-{place}").text.split()[1]) for place in "rd")
        assert 100 < held <= budget == 384 and ram + disk == 768 and min(ram, disk) > 100
        assert float(page.last("#rate").text) > 0
        browser.save_screenshot(screenshot)
        page.last("#send").click()
        page.wait_for_text("#activity", "idle")
        assert metric(url, "llamacpp:requests_processing") == 0 and not page.all("#log .error")


def main(nibmul: str, granite: str, screenshot: str) -> None:
    options = ChromeOptions()
    options.binary_location = shutil.which("chromium") or "chromium"
    # Chromium refuses to start its sandbox as root.
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in ["--headless", "--disable-gpu", "--window-size=1200,860", *QUIET, *as_root]:
        options.add_argument(flag)
    service = ChromeService(shutil.which("chromedriver"))
    with Chrome(options, service) as browser, tempfile.TemporaryDirectory() as folder:
        check_recital(browser, nibmul, Path(folder))
        check_granite(browser, nibmul, granite, screenshot)
    print(f"the page works; see {screenshot}")


if __name__ == "__main__":
    main(*sys.argv[1:])
