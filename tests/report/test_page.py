"""The page in headless Chromium."""

import os
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import quantkit
from quantkit.report import build_report, wording
from quantkit.report.explanation import explanation
from quantkit.verifier import verify
from quantkit.verifier.layers import effects
from tests.planner.kit import Net, mlp, noise
from tests.planner.test_budgets import one_touchy_layer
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


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    def run(model, **options):
        path = models.save(model, tmp_path_factory.mktemp("float"), "float.tflite")
        options = {"data": noise(model, 160), "effort": "fast"} | options
        return quantkit.quantize(path, **options).report

    return run


@pytest.fixture(scope="module")
def budgeted(quantized):
    return quantized(one_touchy_layer(), min_sqnr=25)


@pytest.fixture(scope="module")
def saturated(quantized):
    """With long names, and integer outputs that reach the ends of their fixed ranges."""
    net, scope = Net(), "functional_1/encoder_block_12/feed_forward"
    x = net.dense(net.input("x", (1, 16)), 16, f"{scope}/dense", weights=net.normal(16, 16, std=2))
    outputs = [net.op(op, x, name=f"{scope}/{op}") for op in ("TANH", "LOGISTIC")]
    model = net.model(*outputs, net.op("SOFTMAX", x, name=f"{scope}/SOFTMAX", beta=1.0))
    return quantized(model, recipe="int8", io="int8")


def cut_off(page):
    """The text that runs out of its cell or card."""
    return page.evaluate(
        """[...document.querySelectorAll(".card, .card :not(svg, svg *, pre, pre *, option)")]
        .filter((e) => e.clientWidth && e.scrollWidth > e.clientWidth + 1)
        .map((e) => e.textContent)"""
    )


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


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
    expect(page.locator("#errors figcaption")).to_contain_text(
        f"{report.layers[2].error.added_db:.1f} dB"
    )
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
    expect(detail).to_contain_text(f"{report.layers[2].error.distribution.clipped:.2%} of its")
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
    page.get_by_role("button", name="Next").press("Enter")
    expect(page.locator(":focus")).to_have_text("block99/mul")
    # Several layers share each pixel of the plot.
    plot, caption = page.locator("#errors svg"), page.locator("#errors figcaption button")
    plot.hover()
    expect(caption).not_to_have_text("block1700/mul")
    box = plot.bounding_box()
    plot.hover(position={"x": 48 + (box["width"] - 48) * 1701.5 / 2001 + 1, "y": 250})
    expect(caption).to_have_text("block1700/mul")
    page.get_by_label("Filter layers").fill("block1999")
    assert names(page) == ["block1999/mul"]
    page.locator("#culprits button").first.click()
    expect(page.locator("tr.layer.open")).to_contain_text("block1700/mul")
    assert page.locator("*").count() < 3000


def test_a_budget_is_stated_with_each_plan_once(show, budgeted):
    page, plans = show(budgeted.to_html()), budgeted.to_dict()["trade_offs"]
    assert len({plan["size"] for plan in plans}) == len(plans) > 1
    card = page.locator("#trade-offs")
    expect(card).to_contain_text("the fastest plan with an SQNR of at least 25 dB")
    expect(card.locator("circle")).to_have_count(len(plans))
    expect(card.locator("li")).to_have_count(len(plans))
    (chosen,) = (plan for plan in plans if plan["chosen"])
    searched, confirmed = (chosen[key]["sqnr_db"] for key in ("search", "confirmation"))
    assert confirmed == pytest.approx(budgeted.sqnr_db, abs=0.01)
    assert chosen["sqnr_db"] == min(searched, confirmed)
    expect(card.locator("li", has_text="chosen")).to_contain_text(
        f"search {searched:.1f} dB confirmation {confirmed:.1f} dB"
    )


def test_each_layer_of_a_budget_has_its_noise_and_its_price(show, budgeted):
    page = show(budgeted.to_html())
    why = dict(zip(names(page), page.locator("tr.layer").all_inner_texts(), strict=True))
    shares = [
        float(re.search(r"makes (?:under )?([\d.]+)% of the noise when all layers are int8", t)[1])
        for name, t in why.items()
        if name != "x"
    ]
    assert sum(shares) == pytest.approx(100, abs=2) and sum(shares[1:3]) > 95
    # 64 by 32 weights, and 8 by 32, take one more byte each, and no scales.
    assert re.search(r"Against int8, fp16 costs 1.79 kB and \d+% of the latency", why["touchy"])
    assert "fp16 would cost 192 B" in why["head"]


def test_a_size_limit_with_no_samples_still_lists_its_plans(show, quantized):
    report = quantized(mlp(), data=None, recipe="dynamic-int8", max_size=11000)
    page = show(report.to_html())
    expect(page.locator("#trade-offs")).to_contain_text("a file of at most 11,000 bytes")
    expect(page.locator("#trade-offs li", has_text="chosen")).to_contain_text(f"{report.size:,}")
    expect(page.locator("#layers")).to_contain_text(
        re.compile("not measured for noise. Against dynamic-int8, dynamic-int4.* saves")
    )


def test_a_metric_shows_its_drop(show, quantized):
    page = show(quantized(mlp(), max_drop=0.5, evaluate=lambda path: np.float32(1)).to_html())
    card = page.locator("#trade-offs")
    expect(card).to_contain_text("a drop of at most 0.5")
    expect(card.locator("li")).to_have_text([re.compile("search.*drop 0 confirmation.*drop 0")])
    expect(card).to_contain_text("no layer was moved")


@pytest.mark.parametrize("op", ["TANH", "LOGISTIC", "SOFTMAX"])
def test_the_histogram_shows_what_a_fixed_range_clips(show, saturated, op):
    page = show(saturated.to_html())
    page.locator("tr.layer", has_text=f"/{op}").click()
    detail = page.locator("tr.detail")
    share = next(x for x in saturated.layers if x.op == op).error.distribution.clipped
    expect(detail.locator("path.clipped")).to_be_visible()
    expect(detail.locator("dl")).to_contain_text(f"{share:.2%} of its values, by one step at most")
    expect(detail.locator("figcaption")).to_contain_text(f"{share:.2%} clipped")


def test_a_layer_that_clips_nothing_shows_and_says_none(show, report):
    page = show(report.to_html())
    page.locator("tr.layer").nth(1).click()
    expect(page.locator("tr.detail")).to_contain_text("none of its values")
    expect(page.locator("tr.detail path.clipped")).to_have_attribute("d", "")
    assert "inherited error" in explanation(replace(report.layers[1].error, cause="clipping"))


def test_the_caption_names_the_layer_that_the_plot_marks(show, budgeted):
    page, labels = show(budgeted.to_html()), [layer.label for layer in budgeted.layers]
    plot, caption = page.locator("#errors svg"), page.locator("#errors figcaption button")

    def marked():
        box = plot.bounding_box()
        along = (middle(plot.locator(".marker")) - box["x"] - 48) / (box["width"] - 48)
        return labels[int(along * len(labels))]

    assert caption.inner_text() == marked() == budgeted.worst_layers[0].label
    plot.hover(position={"x": 60, "y": 100})
    assert caption.inner_text() == marked() == "x"
    page.locator("#errors .chart").press("ArrowRight")
    page.mouse.move(0, 0)
    page.set_viewport_size({"width": 700, "height": 800})
    expect(page.locator("#errors svg[width^='6']")).to_be_visible()
    assert caption.inner_text() == marked() == "first"


def test_the_keyboard_reaches_and_reads_every_plot(show, budgeted):
    page = show(budgeted.to_html())
    page.locator("tr.layer button").nth(1).press("Enter")
    page.locator("#culprits button").first.focus()
    read = []
    for _ in range(page.locator("button, input, select, [tabindex]").count()):
        page.keyboard.press("Tab")
        if page.locator(".chart:focus").count():
            caption = page.locator("figure:focus-within figcaption")
            page.keyboard.press("Home")
            first = caption.inner_text()
            page.keyboard.press("ArrowRight")
            read.append(caption.inner_text() != first)
        if page.locator("tr.layer:last-child :focus").count():
            break
    assert read == [True] * 3


@pytest.mark.parametrize(
    "start", ["#culprits button", "#bytes button", "#errors .chart", "#errors figcaption button"]
)
def test_focus_follows_a_jump_to_a_row(show, report, start):
    page = show(report.to_html())
    page.locator(start).first.press("Enter")
    expect(page.locator("tr.layer.open button")).to_be_focused()
    expect(page.locator("tr.layer.open")).to_be_in_viewport(ratio=0.99)


def test_nothing_is_cut_off_at_any_width(show, saturated, quantized):
    for report in (saturated, quantized(mlp(), recipe="dynamic-int4")):
        page = show(report.to_html())
        page.locator("tr.layer").nth(1).click()
        for width in (340, 380, 641, 700, 820, 901, 981, 1024, 1151, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert cut_off(page) == [], width
            assert page.locator("tr.layer td").nth(1).bounding_box()["width"] > 180, width


def test_a_phone_sorts_by_size_and_has_targets_for_a_finger(show, budgeted):
    page = show(budgeted.to_html(), width=380, has_touch=True, is_mobile=True)
    page.get_by_role("button", name="Size").tap(timeout=2000)
    assert names(page)[0] == max(budgeted.layers, key=lambda layer: layer.bytes).label
    for width in (380, 800):
        page.set_viewport_size({"width": width, "height": 1180 - width})
        targets = page.locator("button:visible, input, select")
        sizes = targets.evaluate_all("all => all.flatMap((e) => [e.offsetWidth, e.offsetHeight])")
        assert min(sizes) >= 44


def test_a_tap_on_the_plot_marks_a_layer_and_the_caption_opens_it(show, report):
    page = show(report.to_html(), width=380, has_touch=True)
    page.locator("#errors svg").tap(position={"x": 60, "y": 100})
    expect(page.locator("tr.layer.open")).to_have_count(0)
    page.locator("#errors figcaption button").tap()
    expect(page.locator("tr.layer.open")).to_have_attribute("data-index", "0")


@pytest.mark.parametrize("widths", [(380, 800), (800, 380)])
def test_turning_a_phone_with_a_row_open_keeps_the_table(show, report, widths):
    def layout(page):
        cells = page.locator("#layers :is(th, td):visible")
        return cells.evaluate_all("all => all.map((e) => [e.offsetLeft, e.offsetWidth])")

    turned, fresh = (show(report.to_html(), width=width, has_touch=True) for width in widths)
    for page in (turned, fresh):
        page.locator("tr.layer").nth(2).tap()
    turned.set_viewport_size({"width": widths[1], "height": 800})
    assert layout(turned) == layout(fresh)


def test_an_output_shows_every_figure_that_the_summary_has(show, report, monkeypatch):
    monkeypatch.setattr(wording, "figures", lambda part: ["one", "two", HOSTILE, "four"])
    page = show(report.to_html())
    for place in (".stats", "#outputs"):
        expect(page.locator(place)).to_contain_text(re.compile("one.*two.*<img.*four"))
