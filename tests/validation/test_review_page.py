"""The review page in a real browser, behind its server and as a file that was sent."""

import csv
import json
import sqlite3
import types
from pathlib import Path

import browser
import pytest
from judged import judge, run
from reviewing import chat, listed, serve, write_log  # noqa: F401
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

import oloproof
from oloproof.evaluators import ConversationCompleted

# ruff: noqa: F811

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(not browser.is_installed(), reason="needs chromium and its driver"),
]

MARKUP = "</script><img src=x onerror=\"document.title='ran'\"><!-- **<b>x</b>**"
# The lowest contrast of any text that the person must read, against what lies behind it.
CONTRAST = """
const paint = Object.assign(document.createElement("canvas"), { width: 1, height: 1 });
const pen = paint.getContext("2d", { willReadFrequently: true });
function light(colours) {
  for (const colour of colours) { pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((x) => (x / 255) ** 2.2);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
const behind = (x) => (x ? [...behind(x.parentElement), getComputedStyle(x).backgroundColor] : []);
const read = document.querySelectorAll(".bubble, .hint, .text, #choices button, #count, #note");
const ratios = [...read].map((x) => light([getComputedStyle(x).color]) / light(behind(x)));
return [Math.min(...ratios.map((x) => Math.max(x, 1 / x))), light(behind(document.body))];
"""


@pytest.fixture(scope="module")
def driver():
    with browser.start() as started:
        yield started


class Page:
    def __init__(self, driver):
        self.driver = driver
        self.run = driver.execute_script

    def open(self, place, number=1, **options):
        browser.show(self.driver, getattr(place, "address", place), **options)
        self.at(number)

    def text(self, query):
        return self.run("return document.querySelector(arguments[0])?.innerText ?? ''", query)

    def says(self, query, words):
        wait = WebDriverWait(self.driver, 30, poll_frequency=0.01)
        wait.until(lambda _: words in self.text(query), f"{query} never said {words}")

    def at(self, number):
        self.says("#question h2", f"No. {number}")

    def press(self, *keys):
        ActionChains(self.driver).send_keys(*keys).perform()

    def label(self, key, number):
        self.at(number)
        self.press(key)
        self.says("#status", f"No. {number} saved")

    def click(self, query):
        self.driver.find_element("css selector", query).click()

    def note(self):
        return self.run("return document.getElementById('note').value")

    def download(self, query):
        """The file that a click downloads."""
        folder = Path("downloads").resolve()
        behaviour = {"behavior": "allow", "downloadPath": str(folder)}
        self.driver.execute_cdp_cmd("Browser.setDownloadBehavior", behaviour)
        self.click(query)
        wait = WebDriverWait(self.driver, 30, poll_frequency=0.01)
        return wait.until(lambda _: [x for x in folder.glob("*.csv") if x.stat().st_size])[0]


@pytest.fixture
def page(driver):
    driver.get_log("browser")
    yield Page(driver)
    driver.execute_script("localStorage.clear()")
    errors = [x["message"] for x in driver.get_log("browser") if x["source"] != "network"]
    driver.execute_cdp_cmd("Page.navigate", {"url": "about:blank"})
    assert errors == []


def test_a_whole_sitting_by_keyboard(page, serve, listed):
    write_log(8)
    page.open(serve("log.jsonl --sample 3"))
    page.label("g", 1)
    page.at(2)
    page.press("jjjk", "j", "n", "gone bad", Keys.ENTER)
    assert page.text(".chosen .who") == "user, turn 2"
    page.label("b", 2)
    page.press("u")
    page.says("#status", "Undone")
    assert (page.note(), listed("label")) == ("gone bad", [("good",)])
    page.label("B", 2)
    page.at(3)
    page.press(Keys.RIGHT)
    page.says("#end", "Go to the 1 that you skipped")
    page.press(Keys.TAB, Keys.ENTER)
    page.label("g", 3)
    page.says("#end", "oloproof labels list")
    assert "3 conversations, drawn at random from 8" in page.text("#end")
    assert page.text(".tally").split() == ["2", "good", "1", "bad"]
    assert listed("label", "note", "note_turn") == [
        ("good", "", None),
        ("bad", "gone bad", 2),
        ("good", "", None),
    ]
    page.press(Keys.TAB, Keys.ENTER)
    page.at(4)
    assert page.text("#count") == "3 of 6 labelled"


def test_a_held_key_a_shortcut_and_a_second_click_label_nothing(page, serve):
    write_log()
    page.open(serve())
    for how in {"repeat": True}, {"ctrlKey": True}:
        event = "new KeyboardEvent('keydown', {key: 'g', bubbles: true, ...arguments[0]})"
        page.run(f"document.body.dispatchEvent({event})", how)
    second_click = "new MouseEvent('click', {detail: 2})"
    page.run(f"document.querySelector('#choices button').dispatchEvent({second_click})")
    assert page.text("#count") == "0 of 5 labelled"


def test_a_reload_keeps_the_place_the_draft_and_the_undo(page, serve, listed):
    write_log()
    page.open(serve())
    page.label("g", 1)
    page.at(2)
    page.press("n", "half a thou")
    page.driver.refresh()
    page.at(2)
    assert (page.note(), page.text("#count")) == ("half a thou", "1 of 5 labelled")
    page.press(Keys.LEFT)
    page.at(1)
    page.press("n", "after all")
    page.says("#status", "Note saved")
    page.press(Keys.ESCAPE, "u")
    page.says("#status", "Undone")
    assert (listed("label"), page.note()) == ([], "after all")


def test_a_second_tab_takes_nothing_away(page, serve, listed):
    write_log()
    server = serve()
    page.open(server)
    first = page.driver.current_window_handle
    page.driver.switch_to.new_window("tab")
    page.open(server)
    page.press("n", "why", Keys.ENTER)
    page.label("b", 1)
    page.label("b", 2)
    page.driver.close()
    page.driver.switch_to.window(first)
    page.says("#count", "2 of 5")
    page.label("b", 1)
    page.label("g", 3)
    assert listed("label", "note") == [("bad", "why"), ("bad", ""), ("good", "")]


def test_a_save_that_fails_is_shown_as_failed_and_is_not_lost(page, serve, listed):
    write_log()
    page.open(serve())
    store = sqlite3.connect(".oloproof/labels.sqlite", isolation_level=None)
    store.execute("CREATE TRIGGER t BEFORE INSERT ON labels BEGIN SELECT raise(FAIL, 'full'); END")
    page.press("n", "why", Keys.ENTER, "b")
    page.says("#failure", "1 label not saved")
    assert (page.text("#status"), page.text("#count")) == ("Not saved", "0 of 5 labelled")
    page.at(2)
    page.press("g")
    page.says("#status", "Not saved")
    store.execute("DROP TRIGGER t")
    store.close()
    page.click("#retry")
    page.says("#status", "Saved")
    assert listed("label", "note") == [("bad", "why")]


def test_what_a_stopped_server_missed_can_be_downloaded_or_saved_later(page, serve, listed, cli):
    write_log()
    server = serve()
    page.open(server)
    server.stop()
    server.thread.join()
    page.press("b")
    page.says("#failure", "1 label not saved")
    assert "1 new label" in cli(f"labels import {page.download('#rescue')} --by other").out
    page.open(serve(), 2)
    page.says("#status", "Saved")
    assert listed("by", "label") == [("other", "bad"), ("model", "bad")]


def test_a_sent_file_keeps_its_work_and_its_text_stays_text(page, cli, listed):
    write_log([chat(f"={n}", MARKUP, MARKUP, "And?", str(n)) for n in range(3)])
    assert cli("review log.jsonl --by model --out page.html").code == 0
    Path("log.jsonl").unlink()
    page.open(Path("page.html"))
    assert [page.text(".user"), page.text(".assistant")] == [MARKUP, MARKUP]
    notes = ['=1+1;@A1, "so" é', "'- " + MARKUP]
    page.press("j", "n", notes[0], Keys.ENTER)
    page.label("b", 1)
    page.open(Path("page.html"), 2)
    page.press("n", notes[1], Keys.ENTER)
    page.label("g", 2)
    page.label("g", 3)
    assert notes[1] in page.text(".notes")
    assert page.run("return [document.images.length, document.title == 'ran']") == [0, False]
    path = page.download("#end .main")
    for delimiter in ",;":
        with path.open(encoding="utf-8-sig", newline="") as file:
            cells = [cell for line in csv.reader(file, delimiter=delimiter) for cell in line]
        assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert "3 new labels" in cli(f"labels import {path} --by model").out
    stored = listed("label", "note", "note_turn")
    assert stored == [("bad", notes[0], 1), ("good", notes[1], None), ("good", "", None)]
    assert "0 new labels, 3 already stored" in cli(f"labels import {path} --by model").out
    assert listed("label", "note", "note_turn") == stored


def test_a_sent_file_says_so_if_the_browser_keeps_nothing(page, cli):
    write_log()
    cli("review log.jsonl --by model --out page.html")
    page.open(Path("page.html"))
    page.run("Storage.prototype.setItem = () => { throw new Error('full'); }")
    page.press("g")
    page.says("#failure", "Download it before you close the page")
    assert page.text("#status") == "Not saved"


def test_a_score_has_a_key_for_each_step_and_a_box_for_the_rest(page, serve, listed):
    run([(1, 1), (2, 2)], judge(feedback_value_type=float, score_range=(1, 5)))
    page.open(serve("latest --criterion good"))
    page.label("4", 1)
    page.at(2)
    page.click("#score")
    page.label("2.5" + Keys.ENTER, 2)
    assert listed("label") == [("4",), ("2.5",)]


def test_approvals_are_shown(page, serve):
    calls = [
        {"name": "refund", "status": "denied", "waited": True},
        {"name": "pay", "status": "pending"},
    ]
    replies = iter([{"answer": None, "tool_calls": calls}, "Paid."])
    adapter = types.SimpleNamespace(
        ask=lambda _: next(replies), answer_approval=lambda *_: next(replies)
    )
    oloproof.evaluate(
        system=lambda: adapter,
        dataset=[{"turns": ["Pay.", {"approve": True}]}],
        evaluators=[ConversationCompleted()],
    )
    page.open(serve("latest"))
    marks = page.driver.find_elements("css selector", ".step .badge, .approval")
    assert [mark.text for mark in marks] == ["denied", "approved", "[approved]"]


def test_data_is_shown_as_fields_and_never_as_json(page, serve):
    function = {"name": "find", "arguments": '{"order_id": 12345678901234567890}'}
    result = {"paid": True, "items": [{"name": "lamp"}], "raw": '{"a": []}'}
    log = chat("c", "Where?", "Here.", expected={"plan": ["a", "b"]})
    log["messages"][1:1] = [
        {
            "role": "assistant",
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": "1", "content": json.dumps(result)},
    ]
    write_log([log])
    page.open(serve())
    closed = page.text("#work")
    page.click(".step summary")
    assert "order id: 12345678901234567890 → paid: yes" in closed
    assert "lamp" in page.text(".step > dl:last-child")
    assert not {*'{}[]"'} & {*closed, *page.text("#work")}


@pytest.mark.parametrize(("width", "scheme"), [(360, "light"), (1200, "dark")])
def test_long_conversations_fit_and_can_be_read(page, serve, shared_data, width, scheme):
    runs = json.loads((shared_data / "taubench/gpt-4o-airline.json").read_text())
    Path("tau.json").write_text(json.dumps(sorted(runs, key=lambda x: -len(x["traj"]))[:2]))
    page.open(serve("tau.json"), width=width, scheme=scheme)
    page.run("document.querySelectorAll('details').forEach((x) => { x.open = true; })")
    assert "Airline Agent Policy" in page.text("#guide")
    assert "reward" not in page.text("body")
    assert page.run("return document.documentElement.scrollWidth") <= width
    contrast, background = page.run(CONTRAST)
    assert (contrast >= 4.5, background < 0.5) == (True, scheme == "dark")
    page.run("scrollTo(0, 1500)")
    page.press("n", "writing keeps the place")
    assert page.run("return scrollY") == 1500
    page.click("#choices .fail")
    page.at(2)
    assert page.run("return [scrollY, document.activeElement.id]") == [0, "question"]
