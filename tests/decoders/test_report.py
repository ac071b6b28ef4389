"""A decoder's verdict and advice, and how its answers are shown."""

import pytest

from quantkit.decoders.compression import StoredLayer
from quantkit.decoders.proof import Answers, TextScores
from quantkit.decoders.proof.grades import TextFidelity
from quantkit.decoders.report import DecoderFindings, DecoderInvocation, DecoderReport
from tests.report.test_page import BROWSER, browser, show  # noqa: F401

MARKUP = "</script><img src=x onerror=alert(1)>\x1b[2J\nVerdict   good"


def report(kl, high=None, tokens=700, answer="Hello.", **changed):
    how = {"data": ["my text.txt"], "recipe": "dynamic-int4", "effort": "standard"} | changed
    fidelity = TextFidelity(
        "decode",
        "logits",
        "logits",
        20.0,
        0.9,
        kl,
        kl_interval=kl and (kl / 2, high or kl),
        perplexity=21.0,
        float_perplexity=20.0,
    )
    layers = [
        StoredLayer("table", "int8", 600, 620, 0.001, ()),
        StoredLayer("blocks/0/down", "int4", 400, 230, 0.02, ("rotation",)),
    ]
    findings = DecoderFindings(
        DecoderInvocation("model", tokenizer=None, context=512, max_size=None, bundled=True, **how),
        family="llama",
        weight_count=1000,
        cache_size=4096,
        tflite_size=900,
        stored=layers,
        scores=TextScores(fidelity, tokens, 8, 30.0, 1 << 20, {}),
        built_in=how["data"] is None,
        bundle_size=1000,
        answers=Answers("Why?", answer, "Because.", same_prompt=True),
        more_notes=[],
        more_warnings=[],
    )
    return DecoderReport(findings)


@pytest.mark.parametrize(
    ("kl", "options", "verdict"),
    [
        (0.09, {}, "good"),
        (0.09, {"high": 0.11}, "fair"),
        (0.29, {}, "fair"),
        (0.3, {}, "poor"),
        (1.0, {}, "ruined"),
        (None, {}, "ruined"),
        (0.001, {"tokens": 63}, "not measured"),
        (0.5, {"tokens": 63}, "poor"),
        (0.2, {"data": None, "high": 0.4}, "not measured"),
        (2.0, {"data": None}, "ruined"),
    ],
)
def test_the_verdict_follows_the_worse_end_of_kl(kl, options, verdict):
    found = report(kl, **options)
    assert found.verdict == verdict
    assert bool(found.warnings) == (verdict in ("poor", "ruined"))
    assert ("\nNext " in found.to_text()) == (verdict != "good")


@pytest.mark.parametrize(
    ("kl", "options", "ending"),
    [
        (0.2, {"effort": "fast"}, "--recipe dynamic-int4 --context 512"),
        (0.2, {}, "--recipe dynamic-int8 --context 512 --max-size 1200"),
        (0.5, {}, "--recipe dynamic-int8 --context 512"),
        (0.2, {"recipe": "dynamic-int8"}, "--recipe fp16 --context 512"),
        (0.01, {"recipe": "dynamic-int8"}, "--recipe dynamic-int4 --context 512"),
    ],
)
def test_the_next_step_is_a_command(kl, options, ending):
    command = report(kl, **options).next_step.command
    assert command == f"quantkit quantize model -o retry.litertlm --data 'my text.txt' {ending}"


def test_an_answer_cannot_steer_the_terminal():
    lines = report(0.5, answer=MARKUP).to_text().splitlines()
    assert all(map(str.isprintable, lines))
    assert sum(line.startswith("Verdict") for line in lines) == 1


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not on the PATH")
def test_the_page_shows_both_answers_as_text(show):  # noqa: F811
    page = show(report(0.2, answer=MARKUP).to_html(), width=360)
    answers = page.locator("#answers").inner_text()
    assert "<img src=x onerror=alert(1)>" in answers
    assert "Because." in answers
    assert page.locator("img").count() == 0
    assert "KL 0.2" in page.locator(".stats").inner_text()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.locator("#culprits button").first.click()
    assert "blocks/0/down" in page.locator("tr.detail").inner_text()
