"""The page in a real browser, opened from its file."""

import os
import shutil

import pytest

from stages.reporting.write import write_report
from tests.reporting.folders import evaluation

MARKUP = '</pre></svg><img src=x>"<script>document.title="ran"</script>'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,900"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    root = tmp_path_factory.mktemp("page")
    figures = [
        evaluation(root, "original", 2),
        evaluation(root, "<b>$x_1$</b>", 2.25, reference=MARKUP, word=MARKUP, command=f"echo '{MARKUP}'"),
        evaluation(root, "original", dataset=MARKUP, canonical=False),
    ]
    write_report(figures, [], root / "out")

    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), f"--user-data-dir={root / 'profile'}", *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        session.get((root / "out" / "report.html").as_uri())
        yield session


def each(browser, selector, expression="node.textContent"):
    script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
    return browser.execute_script(script, selector)


def test_the_page_loads_nothing_and_logs_no_error(browser):
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
    ids = each(browser, "[id]", "node.id")
    assert len(ids) == len(set(ids))


def test_users_text_stays_text(browser):
    assert browser.title == "Perplexity report" and each(browser, "script, img, b") == []
    assert "<b>$x_1$</b>" in each(browser, "#overview tbody th")
    assert "<b>$x_1$</b>" in each(browser, "svg text")
    assert set(each(browser, ".passage [title]")) == {MARKUP}


def test_each_setup_has_a_drawn_chart(browser):
    assert each(browser, ".setup svg", "node.getBoundingClientRect().height > 150") == [True] * 3
    labels = each(browser, "svg text")
    assert labels.count("Loss by position in the window") == labels.count("Perplexity, with its 95% interval") == 2


def test_a_figure_leads_to_its_command(browser):
    browser.find_element("link text", "9.49").click()
    assert each(browser, ":target pre") == [f"echo '{MARKUP}'"]


def test_figures_carry_intervals_and_marks(browser):
    cells = each(browser, "#overview td:has(a)", "node.innerText.replace(/\\s+/g, ' ')")
    assert cells == ["9.49 [5.68, 15.86]", "20.09 [12.02, 33.57] canonical: false", "7.39 [4.42, 12.35]"]


def test_tokens_that_lose_more_are_darker(browser):
    colours = each(browser, ".passage > [title]:last-child", "getComputedStyle(node).backgroundColor")
    opacities = [float(colour.strip(")").split(",")[3]) for colour in colours]
    assert opacities == pytest.approx([0.85, 0.51, 0.17], abs=0.01)


def test_a_narrow_screen_does_not_scroll_sideways(browser):
    browser.set_window_size(500, 800)
    assert browser.execute_script("return document.documentElement.scrollWidth") <= 500
    browser.set_window_size(1200, 900)
