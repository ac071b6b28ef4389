"""The page in headless Chromium."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from quantkit.report import build_report
from quantkit.verifier import verify
from quantkit.verifier.layers import effects
from tests.report.conftest import HOSTILE, planned
from tests.verifier import models

BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = pytest.mark.skipif(
    BROWSER is None and "CI" not in os.environ, reason="Chromium is not on the PATH"
)


@pytest.fixture(scope="module")
def browser():
    assert BROWSER, "Install Chromium."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. It must raise no error and ask for no other file."""
    problems, pages = [], []

    def open_page(html, width=1200, **options):
        path = tmp_path / "report.html"
        path.write_text(html, encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("request", lambda r: r.url == path.as_uri() or problems.append(r.url))
        page.goto(path.as_uri())
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


@pytest.fixture(scope="module")
def report(clipped):
    return planned(clipped, source=f"models/{HOSTILE}", notes=[HOSTILE])


def names(page):
    return page.locator("tr.layer button").all_inner_texts()


def test_the_top_has_the_verdict_figures_and_next_step(show, report):
    page = show(report.to_html())
    expect(page.locator(".verdict")).to_contain_text("Do not ship it")
    expect(page.locator(".stats")).to_contain_text(f"{report.sqnr_db:.1f} dB")
    assert page.locator("#next pre").first.text_content() == report.next_step.recipe_file.rstrip()
    page.locator("#next button").first.click()
    expect(page.locator("#next button").first).to_have_text("Copied")
    expect(page.locator("#bytes")).to_contain_text("int8 weights 256 B")
    expect(page.locator("#trade-offs circle")).to_have_count(2)


def test_the_plot_leads_to_the_layer_that_adds_the_error(show, report):
    page = show(report.to_html())
    plot = page.locator("#errors svg")
    added, inherited = (plot.locator(f"path.{s}").bounding_box() for s in ("added", "inherited"))
    assert added["height"] > 100 and inherited["height"] > 100
    plot.hover()
    expect(page.locator(".tip")).to_contain_text(f"{report.layers[2].error.added_db:.1f} dB")
    plot.click()
    expect(page.locator("tr.layer.open")).to_have_attribute("data-index", "2")


def test_the_table_sorts_and_filters(show, report):
    page = show(report.to_html())
    hostile = names(page)[2]
    page.get_by_role("button", name="Blame").click()
    assert names(page)[0] == hostile
    page.get_by_role("button", name="Blame").click()
    assert names(page)[-1] == hostile
    page.get_by_label("Filter layers").fill("RULE 1")
    assert names(page) == ["third"]
    page.get_by_label("Filter layers").fill("")
    page.get_by_label("Precision").select_option("float")
    expect(page.locator("tr.layer")).to_have_text([re.compile("third.*rule 1 says so")])


def test_a_row_opens_its_histogram_with_the_range_and_share_clipped(show, report):
    page = show(report.to_html())
    page.locator("tr.layer button").nth(2).press("Enter")
    detail = page.locator("tr.detail")
    expect(detail).to_contain_text(f"{report.layers[2].error.distribution.clipped:.2%} of the")
    kept, clipped = (detail.locator(s).bounding_box() for s in ("rect.range", "path.clipped"))
    assert clipped["x"] < kept["x"] and 0 < kept["width"] < clipped["width"] / 3
    page.locator("tr.layer").nth(2).click()
    expect(detail).to_have_count(0)


def test_names_stay_text(show, report):
    page = show(report.to_html())
    page.locator("#culprits button").first.click()
    assert names(page)[2] == HOSTILE.replace("\x1b", "\\u001b").replace("\u202e", "\\u202e")
    assert page.locator("img").count() == 0
    assert page.evaluate("window.hacked") is None


def test_a_narrow_screen_needs_no_sideways_scrolling(show, report):
    page = show(report.to_html(), width=340)
    page.locator("tr.layer").nth(2).click()
    expect(page.locator("tr.detail svg")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    assert page.locator("tr.layer button").nth(2).bounding_box()["width"] > 80


def test_the_colours_follow_the_system(show, report):
    red = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)"
    light, dark = (show(report.to_html(), color_scheme=s).evaluate(red) for s in ("light", "dark"))
    assert dark < 40 and light > 200


def test_two_reports_in_a_notebook_keep_to_themselves(show, report):
    page = show(f"<meta charset=utf-8><table><td>cell</table>{report._repr_html_() * 2}")
    for frame in page.locator("iframe").all():
        expect(frame.content_frame.locator("tr.layer")).to_have_count(5)
    assert page.evaluate("getComputedStyle(document.querySelector('td')).padding") == "1px"
    assert page.frames[1].evaluate("origin") == "null"


def test_a_result_with_no_samples_still_has_a_page(show, tmp_path):
    model = models.chain()
    page = show(planned(verify(model, models.save(model, tmp_path), None)).to_html())
    expect(page.locator(".stats")).to_contain_text("Not measured")
    page.locator("tr.layer").first.click()
    expect(page.locator("tr.detail")).to_contain_text("No values were recorded")


def test_two_thousand_layers_make_a_small_page_that_reaches_them_all(show, tmp_path, monkeypatch):
    monkeypatch.setattr(effects, "_WORK", 0)
    model = models.long_chain(2000)
    other = models.edited(model, "block1700/mul", lambda factor: factor / 2)
    html = build_report(
        verify(model, models.save(other, tmp_path), models.samples(model, 2))
    ).to_html()
    page = show(html)
    assert len(html) < 2_000_000
    assert page.locator("*").count() < 3000
    page.get_by_role("button", name="Next").click()
    assert names(page)[0] == "block99/mul"
    page.get_by_label("Filter layers").fill("block1999")
    assert names(page) == ["block1999/mul"]
    page.locator("#culprits button").first.click()
    expect(page.locator("tr.layer.open")).to_contain_text("block1700/mul")
    assert page.locator("*").count() < 3000
