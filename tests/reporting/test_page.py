"""The page in a real browser, opened from its file."""

import os
import re
import shutil
import time
from contextlib import contextmanager

import numpy as np
import pytest

import stages
from stages.reporting import explanations
from stages.reporting.charts.canvas import short
from tests.reporting.folders import candidate, evaluation, written

MARKUP = '</pre></svg><img src=x>"<script>document.title="ran"</script>'
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --window-size=1200,900"
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("page")


@pytest.fixture(scope="module")
def results(root):
    """Three models against a reference, and six more texts, which make the main table too wide for a page."""
    noise = np.repeat([0.1, -0.2, 0.3, 0], 31)
    return [
        candidate(root, "<b>$x_1$</b>", 2.25, word=MARKUP, command=f"echo '{MARKUP}'", protocol="llama_cpp"),
        candidate(root, "w3", 3, 10**5, arrays={"nll": 3 + noise}, protocol="llama_cpp"),
        candidate(root, "w4", 2.5, 10**7, protocol="llama_cpp"),
        *(evaluation(root, "w4", dataset=MARKUP if n == 0 else f"text{n}", canonical=False) for n in range(6)),
    ]


@pytest.fixture(scope="module")
def session(root, results):
    webdriver = pytest.importorskip("selenium.webdriver")
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    written(root, *results)
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in [*FLAGS.split(), f"--user-data-dir={root / 'profile'}", *["--no-sandbox"] * as_root]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as session:
        session.execute_cdp_cmd(
            "Browser.grantPermissions", {"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}
        )
        session.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(root)})
        yield session


@pytest.fixture
def browser(session, root):
    session.get((root / "out/report.html").as_uri())
    return session


@contextmanager
def emulating(browser, command, undo, **settings):
    browser.execute_cdp_cmd(f"Emulation.{command}", settings)
    try:
        yield
    finally:
        browser.execute_cdp_cmd(f"Emulation.{undo[0]}", undo[1])


def screen(browser, width):
    size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    return emulating(browser, "setDeviceMetricsOverride", ("clearDeviceMetricsOverride", {}), **size)


def media(browser, **settings):
    return emulating(browser, "setEmulatedMedia", ("setEmulatedMedia", {}), **settings)


def each(browser, selector, expression="node.textContent"):
    script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
    return browser.execute_script(script, selector)


def until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_the_page_loads_nothing_and_logs_no_error(browser):
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []
    ids = each(browser, "[id]", "node.id")
    assert len(ids) == len(set(ids))


def test_users_text_stays_text(browser):
    assert browser.title == "Perplexity report" and each(browser, "img, b") == [] and len(each(browser, "script")) == 2
    assert "<b>$x_1$</b>" in each(browser, "#results tbody th") and "<b>$x_1$</b>" in each(browser, "svg text")
    assert MARKUP in each(browser, ".passage [title]")


def test_it_opens_with_a_summary_the_contents_the_advice_the_main_table_and_its_chart(browser):
    assert "compared with original" in each(browser, "#summary")[0]
    assert all(each(browser, "nav a", "Boolean(document.querySelector(node.hash))"))
    assert each(browser, "main > section", "node.id")[:2] == ["advice", "results"]
    assert each(browser, "#results tbody th")[0].split() == ["original", "reference"]
    assert each(browser, "#results .best a") == ["9.49", "0.2500"]
    assert "original (reference)" in each(browser, "#results svg text")
    assert browser.find_element("tag name", "body").text.count("local copy") == 1


def test_each_number_leads_to_its_own_command(browser):
    for number, command in (
        ("9.49", f"echo '{MARKUP}'"),
        ("7.39", "python -m stages.evaluate model=original seqlen=32"),
    ):
        browser.find_element("link text", number).click()
        assert each(browser, ":target pre", "node.innerText") == [command]


def test_protocols_settings_and_texts_are_explained(browser):
    terms = dict(each(browser, "#method dl > div", "[...node.children].map(one => one.textContent)"))
    assert "says nothing of what ran a model" in terms["protocol=llama_cpp (WikiText-2)"]
    assert terms["seqlen=32"] == explanations.SETTINGS["seqlen"] and "Wikipedia" in terms["WikiText-2"]
    assert not any(re.search("gptq|llama_cpp", heading) for heading in each(browser, "h2, thead th"))


def test_the_files_beside_it_are_linked(browser, root):
    links = {link for link in each(browser, "a", "node.getAttribute('href')") if not link.startswith("#")}
    assert {"table.tex", "model_card.md", "results.csv"} <= links and all(
        (root / "out" / one).exists() for one in links
    )


def test_each_table_can_be_copied_and_each_chart_saved_from_the_keyboard(browser, root):
    assert set(each(browser, ".table", "node.querySelectorAll('button').length")) == {2}
    assert all(each(browser, "figure", "Boolean(node.querySelector('button'))"))
    for kind, name in (("markdown", "table.md"), ("latex", "table.tex")):
        browser.find_element("css selector", f"[data-copy={kind}]").send_keys("\n")
        until(lambda: each(browser, "#results output") == ["Copied."])
        each(browser, "#results output", "node.textContent = ''")
        copied = browser.execute_script("return navigator.clipboard.readText()")
        assert len(copied) > 500 and (root / "out" / name).read_text("utf-8").startswith(copied)
    browser.find_element("css selector", "[data-save]").send_keys("\n")
    saved = root / "kl-by-size-wikitext2.svg"
    until(lambda: saved.exists() and saved.stat().st_size)
    assert "KL divergence against size on WikiText-2" in saved.read_text("utf-8")


def test_any_two_models_are_compared_as_in_python(browser, results):
    for select, name in zip(browser.find_elements("css selector", "#compare select"), ("w3", "<b>"), strict=True):
        select.send_keys(name)
    rows, expected = each(browser, "#compare tbody tr", "[...node.cells].map(one => one.textContent)"), results[:2]
    expected = stages.compare(*reversed(expected))
    for (_, _, value, _), name in zip(rows, ("perplexity_ratio", "kl_difference"), strict=False):
        numbers = list(map(float, re.findall(r"[-+]?[\d.]+", value)))
        assert numbers == pytest.approx([expected[name + end] for end in ("", "_low", "_high")], rel=3e-3)
    assert rows[1][3] == "<b>$x_1$</b> is better" and rows[2][3] == "not both scored on this text"


def test_the_worst_model_opens_first_and_its_tokens_are_ranked_and_shaded_by_kl(browser):
    assert each(browser, ".worst > details", "[node.firstChild.textContent, node.open]")[:2] == [
        ["w3", True],
        ["w4", False],
    ]
    divergences = each(browser, ".worst > details[open] .tokens td:first-child", "Number(node.textContent)")
    assert divergences == sorted(divergences, reverse=True) and divergences[0] == pytest.approx(1.09, abs=0.01)
    shades = each(browser, ".worst > details[open] p > [title]:last-child", "getComputedStyle(node).backgroundColor")
    opacities = [float(colour.strip(")").split(",")[3]) for colour in shades]
    assert opacities == sorted(set(opacities), reverse=True) and len(opacities) == 4


def test_on_a_phone_a_name_stays_beside_its_numbers(browser):
    with screen(browser, 390):
        each(browser, "details", "node.open = true")
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 390
        each(browser, "#results .scroll", "node.scrollLeft = 9999")
        edges = "[node.firstElementChild, node.lastElementChild].map(one => one.getBoundingClientRect())"
        for name, number in each(browser, "#results tbody tr", edges):
            assert 0 <= name["left"] < name["right"] <= number["left"] + 1 and number["right"] <= 390


def test_in_print_no_column_is_cut_off(browser):
    with screen(browser, 680), media(browser, media="print"):
        browser.execute_script("dispatchEvent(new Event('beforeprint'))")
        assert all(each(browser, "details:not(.source)", "node.open"))
        assert max(each(browser, "table, svg", "node.getBoundingClientRect().right")) <= 680


def test_a_dark_theme_has_light_text_on_a_dark_page(browser):
    with media(browser, features=[{"name": "prefers-color-scheme", "value": "dark"}]):
        (colours,) = each(browser, "body", "['color', 'backgroundColor'].map(key => getComputedStyle(node)[key])")
        ink, page = (np.mean(list(map(int, re.findall(r"\d+", colour)))) for colour in colours)
        assert ink > 200 and page < 40 and "invert" in each(browser, "svg", "getComputedStyle(node).filter")[0]


def test_it_reads_without_its_script(browser):
    with emulating(browser, "setScriptExecutionDisabled", ("setScriptExecutionDisabled", {"value": False}), value=True):
        browser.refresh()
        text = browser.find_element("tag name", "body").text
        assert "9.49" in text and "Source, also in table.md" in text and "Copy as" not in text


def test_after_back_the_numbers_are_those_of_the_models_that_are_chosen(browser, root):
    state = "[[...node.querySelectorAll('select')].map(one => one.value), node.querySelector('tbody').textContent]"
    (first,) = each(browser, "#compare", state)
    for select, name in zip(browser.find_elements("css selector", "#compare select"), ("w3", "<b>"), strict=True):
        select.send_keys(name)
    (chosen,) = each(browser, "#compare", state)
    browser.execute_script("addEventListener('unload', () => {})")  # so that Back loads the page again
    browser.find_element("link text", "table.txt").click()
    until(lambda: browser.current_url.endswith("table.txt"))
    browser.back()
    until(lambda: each(browser, "#compare", state) == [chosen])
    assert chosen != first


def test_on_a_phone_signs_numbers_and_labels_are_readable(browser):
    boxes_of_text = "(range => (range.selectNodeContents(node), range.getClientRects()))(new Range())"
    lines = f"new Set([...{boxes_of_text}].map(one => one.top)).size"
    with screen(browser, 390):
        each(browser, "details", "node.open = true")
        cells = ".cards td.number, .cards td.value"
        boxes = each(browser, cells, "node.getBoundingClientRect()")
        assert len(boxes) > 6 and all(box["left"] >= 0 and box["right"] <= 390 for box in boxes)
        assert max(each(browser, cells, lines)) == 1
        assert set(each(browser, ".cards", "node.parentNode.scrollWidth > node.parentNode.clientWidth")) == {False}
        assert min(each(browser, "svg text", "node.getScreenCTM().a ** 2 + node.getScreenCTM().b ** 2")) > 1.7


def test_a_long_label_breaks_between_its_parts():
    assert short("bartowski/SmolLM2-135M-Instruct-Q4_0.gguf") == "bartowski/SmolLM2-135M-Instruct-\nQ4_0.gguf"


def test_each_command_can_be_copied(browser):
    each(browser, "details", "node.open = true")
    assert set(each(browser, "#commands pre", "node.parentNode.querySelectorAll('button').length")) == {1}
    browser.find_elements("css selector", "[data-command]")[1].send_keys("\n")
    until(lambda: "Copied" in each(browser, "[data-command]"))
    assert browser.execute_script("return navigator.clipboard.readText()") == f"echo '{MARKUP}'"
