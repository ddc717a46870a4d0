"""The page as a reader meets it."""

import json

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.support.ui import Select

import rollmill
from support.chromium import needs_chromium, resize, start_chromium
from support.runs import wait_until
from support.synthetic_runs import (
    as_episode,
    called,
    groups,
    healthy,
    metric,
    said,
    spent,
    votes,
    write_run,
)

pytestmark = needs_chromium

MARKUP = (
    "<!--<script></script><script>window.ran = 1</script>"
    '<img src="missing.png" onerror="window.ran = 1"><b class="theirs">&amp; {{ 7 * 7 }}</b>'
    '<a href="#theirs">\u2028$& ]]> -->'
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as chromium:
        yield chromium


@pytest.fixture
def visit(browser, tmp_path):
    """Afterwards, checks that the page logged nothing and asked for nothing but itself."""
    address = (tmp_path / "report.html").as_uri()

    def open_report(records, width=1280, **description):
        rollmill.report(
            write_run(tmp_path / "run", records, **description), out=tmp_path / "report.html"
        )
        resize(browser, width)
        browser.get(address)
        wait_until(lambda: browser.execute_script("return document.body.dataset.charts"), 60)

    browser.get("about:blank")
    browser.get_log("performance")
    browser.get_log("browser")
    yield open_report
    assert browser.get_log("browser") == []
    events = [json.loads(line["message"])["message"] for line in browser.get_log("performance")]
    sent = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    urls = {request["request"]["url"] for request in sent}
    assert {url for url in urls if not url.startswith("data:")} == {address}


def find(browser, selector):
    return browser.find_elements("css selector", selector)


def texts(browser, selector):
    return [found.get_property("textContent") for found in find(browser, selector)]


def search(browser, words):
    [box] = find(browser, "#search")
    box.send_keys(Keys.BACKSPACE * len(box.get_property("value")), words)
    return int(texts(browser, "#matches")[0].split()[0])


@pytest.mark.parametrize("width", [1280, 360])
def test_every_chart_is_drawn_and_the_page_fits(browser, visit, width):
    visit(healthy() + spent("GPU 0: policy", sampling=75, waiting__disk=25), width)
    charts = find(browser, ".chart")
    assert len(charts) == 9
    assert texts(browser, "#time .bartext") == ["75%", "25%"]
    assert "--out" in texts(browser, "#time .notice")[0]
    for chart in charts:
        assert find(chart, ".bars .point path, .js-line")
    assert "Best constant answer" in texts(browser, "#learning .legendtext")
    assert browser.execute_script("return document.documentElement.scrollWidth") == width


def test_an_empty_run_opens(browser, visit):
    visit([])
    assert texts(browser, "h3") == ["Nothing is stored yet"]


def test_filters_and_search(browser, visit):
    visit(groups(60, lambda task: 2 if task % 10 == 0 else 4, rounds=2) + votes(0.5, 2))
    assert len(find(browser, ".group")) == 15
    find(browser, "#more")[0].click()
    assert len(find(browser, ".group")) == 30

    find(browser, ".finding a")[0].send_keys(Keys.ENTER)
    assert texts(browser, "#matches") == ["54 of these 60 match."]
    Select(find(browser, "#outcome")[0]).select_by_visible_text("kept (6 of 6)")
    Select(find(browser, "#round")[0]).select_by_visible_text("Round 1")
    assert sorted(texts(browser, ".ask")) == [f"… What is puzzle {n}?" for n in (0, 10, 20)]

    assert search(browser, "PUZZLE 10?") == 1
    answers = find(browser, ".answer")
    assert len(answers) == 4 and len({answer.location["y"] for answer in answers}) == 1
    assert "It is 3." in answers[0].text and "pondering" not in answers[0].text
    find(answers[0], "summary")[0].click()
    assert "pondering 10" in answers[0].text

    assert search(browser, "pondering 20") == 1
    assert [mark.text for mark in find(browser, "mark")] == ["pondering 20"] * 4
    assert search(browser, "by vote 1") == 1
    assert texts(browser, ".reason strong")[1] == "A: Answer 2, B: Answer 1"
    assert "It is clearer, by vote 1." in find(browser, ".reason")[1].text
    assert search(browser, "(.*") == 0


def test_markup_stays_text_wherever_it_comes_from(browser, visit):
    def marked_up(row):
        row.completion = f"<think>{MARKUP}</think>{MARKUP}"
        row.task_prompt = [{"role": "user", "content": MARKUP}]
        row.answer = row.given_answer = row.env = MARKUP
        if row.sample_index == 2:
            turns = [*called(MARKUP[:20], MARKUP, MARKUP), {"role": "user", "content": MARKUP}]
            turns += called("look", {"at": row.task_id}, f"Error: {row.task_id} is shut.")
            as_episode(row, [*turns, said(f"<think>{MARKUP}</think>Done.")], "timeout")
        if row.sample_index == 3:
            row.status, row.error, row.score = "scorer_error", MARKUP, None

    rows = groups(10, change=marked_up, rounds=2)
    for row in rows[-4:]:
        row.kept, row.drop_reason = False, MARKUP
    warning = metric("warning", "collapse", text=MARKUP)
    visit([*rows, *votes(0.5, 20, reply=MARKUP), warning], model=MARKUP)

    assert search(browser, "</script>") == 10
    find(browser, ".group > summary")[1].click()
    assert len(find(browser, ".body")) == 2
    for place in (".message pre", ".thinking pre", ".answer > pre", ".reason pre", ".facts dd"):
        assert texts(browser, place)[0] == MARKUP
    for kind in ("call", "result", "message", "thinking"):
        assert texts(browser, f".passage.{kind} pre")[0] == MARKUP
    assert MARKUP in texts(browser, ".finding p") and MARKUP in texts(browser, "#errors td")
    assert any("<!--<script>" in label for label in texts(browser, "#funnel .ytick"))
    assert find(browser, "img, b, .theirs, .chart a") == []
    assert browser.execute_script("return window.ran") is None

    assert search(browser, "task-7 is shut") == 1
    assert [found.text for found in find(browser, ".passage.error mark")] == ["task-7 is shut"]
    assert texts(browser, ".passage summary") == [
        *(f"Turn 1 · call of {MARKUP[:20]}", f"result of {MARKUP[:20]}", "user"),
        *("Turn 2 · call of look", "error of look", "Turn 3 · thinking", "assistant"),
    ]
    assert "limit: timeout" in texts(browser, ".answer .tag")
    assert len(find(browser, "#episodes .chart .main-svg:first-child")) == 3
