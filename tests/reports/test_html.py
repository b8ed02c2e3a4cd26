"""The HTML pages in a real browser, opened from file://."""

import json

import attrs
import browser
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from oloproof.diagnosis.tracking import history_of
from oloproof.model.run import Revision, Shrunk
from oloproof.model.validation import Adjusted
from oloproof.reports.files import write_report
from oloproof.reports.html import history_html

pytestmark = [
    pytest.mark.processes,
    pytest.mark.skipif(not browser.is_installed(), reason="needs chromium and its driver"),
]


@pytest.fixture(scope="module")
def driver():
    with browser.start() as started:
        yield started


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Gives a result's report, which is written only once."""
    reports = {}

    def path_of(result):
        if id(result) not in reports:
            path = tmp_path_factory.mktemp("report") / "report.html"
            write_report(result, "html", path)
            reports[id(result)] = result, path
        return reports[id(result)][1]

    return path_of


@pytest.fixture
def show(driver, written):
    def open_report(result, fragment="", **options):
        browser.show(driver, written(result), fragment, **options)
        return driver

    yield open_report
    driver.execute_script("localStorage.clear()")
    assert driver.get_log("browser") == []


def find(within, selector):
    return within.find_elements("css selector", selector)


def texts(driver, selector):
    """The visible text of each match, with its white space evened out."""
    script = """return [...document.querySelectorAll(arguments[0])]
        .filter((one) => one.checkVisibility())
        .map((one) => one.innerText.toWellFormed())"""
    return [" ".join(text.split()) for text in driver.execute_script(script, selector)]


def listed(driver):
    return texts(driver, ".case > summary > b")


def search(driver, text):
    script = """const box = document.getElementById("search");
        box.value = arguments[0];
        box.dispatchEvent(new Event("input"))"""
    driver.execute_script(script, text)
    return sorted(listed(driver))


def click(driver, selector):
    """From a script, which is much quicker than the driver's own click."""
    driver.execute_script("document.querySelector(arguments[0]).click()", selector)


def follow(driver, selector):
    """Click a link. The page redraws on `popstate`, which always comes before `hashchange`."""
    script = """const [selector, done] = arguments;
        addEventListener("hashchange", () => done(), { once: true });
        document.querySelector(selector).click()"""
    driver.execute_async_script(script, selector)


def test_the_gate_is_first_and_each_part_follows(show, compared):
    driver = show(compared)
    assert texts(driver, "h1") == ["BLOCK exit 1"]
    assert texts(driver, ".reasons li")[0] == "Failed: <b>floor</b>, no-worse"
    script = "return [...document.querySelectorAll('header, section')].map((one) => one.id)"
    sections = driver.execute_script(script)
    assert " ".join(sections) == "gate rules systems failures metrics judges conversations terms"
    assert texts(driver, ".decision .name")[:2] == ["FAIL language=<u>de</u>", "PASS language=en"]
    assert texts(driver, ".turns .figure")[-2:] == ["1.00", "0.75"]
    assert "NOT VALID" in texts(driver, "#judges")[0]

    inside = [
        zone.rect["x"] <= find(row, ".bar")[0].rect["x"]
        for row in find(driver, ".decision")
        for zone in find(row, ".zone")
    ]
    assert inside == [False, True, False, True]  # The last is undecided for want of validation.


def test_the_gate_rules_and_causes_show_with_scripts_blocked(show, compared):
    driver = show(compared, scripts=False)
    assert texts(driver, "h1") == ["BLOCK exit 1"]
    assert len(texts(driver, ".decision")) == 5
    assert texts(driver, ".group h3")[0] == "right failed on turn 2"
    assert "needs JavaScript" in texts(driver, "#conversations")[0]
    assert texts(driver, "#search, #theme, .case") == []


def test_users_text_stays_text_and_nothing_is_loaded(show, compared, hostile, arabic):
    driver = show(compared, "#q=script")
    follow(driver, "[href*='case=%3C']")
    assert driver.title.startswith("BLOCK")
    assert len(find(driver, "script")) == 2
    assert find(driver, "img, u, h3 b, [href^=http]") == []
    shown = "return JSON.stringify(document.querySelector('.failed .assistant').textContent)"
    assert json.loads(driver.execute_script(shown)) == f"wrong {hostile}"
    assert driver.execute_script("return performance.getEntriesByType('resource').length") == 0

    messages = find(driver, ".chat .user")[:2]
    assert messages[0].text == arabic
    assert [one.value_of_css_property("direction") for one in messages] == ["rtl", "ltr"]


def test_the_systems_stand_side_by_side_and_only_the_failing_turn_is_marked(show, compared):
    driver = show(compared, "#case=c004")
    old, new = (find(chat, ".turn") for chat in find(driver, ".chat"))
    assert [turn.rect["y"] for turn in old] == [turn.rect["y"] for turn in new]
    assert old[0].rect["x"] < new[0].rect["x"]
    assert ["failed" in turn.get_attribute("class") for turn in old + new] == [0, 0, 0, 1]
    assert texts(driver, ".who")[2:] == ["user, turn 1", "first difference user, turn 2"]


def test_the_list_is_searched_filtered_and_paged_by_keyboard(show, compared):
    driver = show(compared)

    def press(*keys):
        ActionChains(driver, duration=0).send_keys(*keys).perform()
        return len(listed(driver))

    assert press("/", "C119") == 1
    assert press(*[Keys.BACKSPACE] * 4, *[Keys.TAB] * 3, Keys.ENTER) == 31
    assert texts(driver, "[aria-pressed=true]") == ["Got worse 31"]
    assert press("/", Keys.TAB, Keys.TAB, Keys.ENTER) == 50
    find(driver, "#more")[0].send_keys(Keys.ENTER)
    assert press(Keys.ENTER) == 100
    assert len(find(driver, ".case:nth-child(51) .chat")) == 2


def test_the_view_survives_a_reload_and_back_and_has_a_link(show, airline):
    driver = show(airline)
    search(driver, "hel")
    search(driver, "hello")
    click(driver, "#filters [value=worse]")
    click(driver, f".case:nth-child({listed(driver).index('seat') + 1}) > summary")
    find(driver, "[name=beside] [value=t2]")[0].click()

    def view():
        typed = driver.execute_script("return document.getElementById('search').value")
        return [typed, *texts(driver, "[aria-pressed=true], .chat h4")]

    chats = ["candidate, repeat 2 Passing", "candidate, repeat 1 Failing"]
    assert view() == ["hello", "Got worse 3", *chats]
    driver.refresh()
    assert view() == ["hello", "Got worse 3", *chats]
    link = find(driver, ".controls a")[0].get_attribute("hash")
    for earlier in ["hello", "Got worse 3"], ["hello", "All 4"], ["", "All 5"]:
        driver.back()
        WebDriverWait(driver, 10, 0.02).until(lambda _, earlier=earlier: view() == earlier)
    show(airline, link)
    assert view() == ["hello", "Got worse 3", *chats]
    place = "return document.querySelector('.case[open]').getBoundingClientRect().y"
    assert 0 <= driver.execute_script(place) < 500


def test_back_and_a_reload_keep_the_place_and_the_theme(show, compared):
    driver = show(compared)
    click(driver, "#theme")
    driver.execute_script("document.querySelector('.group > a').scrollIntoView()")
    place = driver.execute_script("return scrollY")
    follow(driver, ".group > a")
    assert driver.execute_script("return scrollY") > place
    driver.back()
    WebDriverWait(driver, 10, 0.02).until(lambda _: texts(driver, "#only-title") == [])
    assert driver.execute_script("return scrollY") == place
    driver.refresh()
    assert driver.execute_script("return scrollY") == place
    assert driver.execute_script("return document.documentElement.style.colorScheme") == "dark"


def test_the_focus_follows_a_link(show, airline):
    driver = show(airline)

    def focus():
        return driver.switch_to.active_element

    follow(driver, ".decision.fail a")
    assert focus().get_attribute("id") == "conversations"
    follow(driver, ".group [href*='case=seat']")
    assert focus().text.startswith("seat")
    click(driver, ".chat + .chat .outcome .jump")
    assert "No idea." in focus().text


def test_a_match_in_a_tool_call_is_marked_and_one_step_away(show, airline):
    driver = show(airline, "#q=tool:look_up+turn:2&case=seat")
    assert set(texts(driver, ".step mark")) == {"look_up"}
    assert texts(driver, ".sought .user") == ["And my seat?"]
    show(airline, "#q=9007199254740993&case=fine")
    click(driver, ".to-match")
    assert driver.switch_to.active_element.text == "9007199254740993"


def test_a_link_that_this_report_cannot_follow_says_so(show, airline):
    driver = show(airline, "#case=gone&show=constructor&only=rule-99&trial=x")
    assert texts(driver, "#unknown") == ["The linked case is not in this list."]
    assert len(listed(driver)) == 5


def test_a_search_reads_the_messages_unless_it_is_widened(show, airline):
    driver = show(airline)
    assert search(driver, "baggage") == ["fine"]
    assert texts(driver, "#found") == ["1 of 5 cases (3 of 15 conversations), the worst first."]
    assert texts(driver, ".bubble mark") == ["Baggage", "Baggage"]
    assert texts(driver, "#filters button")[:3] == ["All 1", "Got worse 0", "Failing 0"]
    click(driver, "#everywhere")
    assert len(listed(driver)) == 5
    assert search(driver, "backend") == ["crash"]


def test_a_search_can_ask_for_a_case_a_check_a_turn_a_tool_or_metadata(show, airline):
    driver = show(airline)
    found = {
        "case:SEAT": ["seat"],
        "case:sea": [],
        "failed:done": ["seat"],
        "failed:done turn:1": [],
        "turn:2": ["crash", "handoff", "seat"],
        "failed:manners": ["rude"],
        "“go away”": ["rude"],
        "9007199254740993": ["crash", "fine", "handoff", "rude", "seat"],
        "turn:2 hello": [],
        "turn:2 thanks": ["rude"],
        "tool:look_up": ["crash", "fine", "rude", "seat"],
        'meta:"cabin=first class"': ["seat"],
        '"go away"': ["rude"],
        '"away go"': [],
        "(.*": [],
    }
    assert {text: search(driver, text) for text in found} == found


def test_the_verdict_comes_first_and_long_text_is_folded(show, airline):
    driver = show(airline, "#case=seat")
    chat = find(driver, ".chat")[1]
    assert texts(driver, ".chat + .chat .outcome .fail .criterion") == ["done", "ends_well"]
    assert find(chat, ".outcome")[0].rect["y"] < find(chat, ".turn")[0].rect["y"]
    assert texts(driver, ".fold pre") == []
    assert texts(driver, ".fold summary")[0].startswith("system prompt 6,000 characters")
    click(driver, ".controls button")
    assert texts(driver, ".step pre")[:2] == ['{ "id": 9007199254740993 }', "baggage: 2"]


def test_a_flaky_case_opens_on_its_failure_beside_a_pass(show, airline):
    driver = show(airline, "#show=flaky")
    assert listed(driver) == ["seat"]
    assert texts(driver, ".case .marks") == ["✓ ✗ ✓"]
    assert texts(driver, ".case > summary .hint")[0].startswith("worse on done, ends_well; failed")
    passing, failing = "candidate, repeat 0 Passing", "candidate, repeat 1 Failing"
    assert texts(driver, ".chat h4") == [passing, failing]

    alone = attrs.evolve(airline, arms=airline.arms[1:], comparisons=(), differences=())
    show(alone, "#case=seat")
    assert texts(driver, ".chat h4") == ["repeat 0 Passing", "repeat 1 Failing"]


def test_a_message_that_was_never_sent_is_not_drawn_as_sent(show, airline):
    driver = show(airline, "#case=crash&beside=none")
    assert texts(driver, ".unsent") == ["turn 3, never sent Pay for it."]
    assert texts(driver, ".absent") == ["the error came before any reply"]
    show(airline, "#case=handoff&beside=none")
    assert texts(driver, ".unsent") == ["turn 2, never sent Are you there?"]
    assert texts(driver, ".absent") == ["sent, but the conversation ended with no reply"]


def test_a_rule_and_a_cause_lead_to_their_conversations(show, airline):
    driver = show(airline)
    follow(driver, ".decision.fail a")
    assert texts(driver, "#only-title") == ["Counts against each-cabin [cabin=first class]"]
    assert texts(driver, "#found") == ["1 of 5 cases (1 of 15 conversations), the worst first."]
    click(driver, "#clear-only")
    assert len(listed(driver)) == 5
    crash = texts(driver, ".group h3").index("The application crashed on turn 2") + 1
    follow(driver, f".group:nth-child({crash}) > a")
    assert listed(driver) == ["crash"]


def test_a_shrunk_script_shows_among_the_failures_and_above_its_cases(show, airline):
    baseline, arm = airline.arms
    case = next(case for case in arm.suite.cases if case.id == "seat")
    shrunk = Shrunk(
        key=(arm.suite.name, arm.system, "seat", 1),
        criterion="done",
        case=attrs.evolve(case, input={"turns": ["And my seat?"]}),
        turn_numbers=(2,),
        plays=4,
    )
    result = attrs.evolve(airline, arms=(baseline, attrs.evolve(arm, shrunk=(shrunk,))))
    driver = show(result)
    assert texts(driver, "#failures .shrunk li") == ["turn 2 And my seat?"]
    follow(driver, ".group:has(.shrunk) > a")
    assert texts(driver, "#only-script li") == ["turn 2 And my seat?"]
    follow(driver, ".group.open > a")
    assert texts(driver, "#only-script")[0].startswith("No shortest script: ")


def test_a_judged_rule_is_drawn_on_what_people_would_have_said(show, compared):
    adjusted = Adjusted(basis="audited", estimate=0.45, lower=0.3, upper=0.6, n_labels=100)
    judged = attrs.evolve(compared.decisions[-1], adjusted=adjusted)
    driver = show(attrs.evolve(compared, gate=attrs.evolve(compared.gate, decisions=(judged,))))
    assert texts(driver, ".decision .figure")[1] == "0.450 [0.300, 0.600] audited, 100 labels"
    judges, peoples = (bar.rect["x"] for bar in find(driver, ".decision .bar"))
    assert peoples < find(driver, ".zone")[0].rect["x"] < judges


def test_printing_lists_every_case_that_was_found(show, compared):
    driver = show(compared, "#show=passing", media="print")
    assert texts(driver, "#chosen, #rest") == ["Only: Passing", "39 more cases not shown."]
    driver.execute_script("dispatchEvent(new Event('beforeprint'))")
    assert len(listed(driver)) == 89
    assert texts(driver, "#rest") == []
    driver.execute_script("dispatchEvent(new Event('afterprint'))")
    assert len(listed(driver)) == 50


def test_a_phone_needs_no_sideways_scrolling_whatever_its_font(show, airline, compared):
    for result, fragment in (airline, "#case=seat"), (compared, "#case=c001"):
        driver = show(result, fragment, width=320)
        for font in "", "20px monospace":
            driver.execute_script("document.body.style.font = arguments[0]", font)
            assert driver.execute_script("return document.documentElement.scrollWidth") <= 320
        old, new = find(driver, ".chat")
        assert new.rect["y"] < old.rect["y"]


def test_the_colours_follow_the_system_and_the_switch(show, airline):
    def background(driver):
        return find(driver, "body")[0].value_of_css_property("background-color")

    light = background(show(airline))
    driver = show(airline, scheme="dark")
    dark = background(driver)
    click(driver, "#theme")
    assert light == background(driver) != dark


def test_the_history_plots_each_run_and_breaks_its_line_at_a_change(driver, airline, tmp_path):
    arm = airline.arms[1]
    kept = tuple(case for case in arm.suite.cases if case.id == "fine")
    smaller = attrs.evolve(
        arm,
        suite=attrs.evolve(arm.suite, cases=kept),
        trials={case.key: arm.trials[case.key] for case in kept},
    )
    runs = [
        (
            attrs.evolve(
                airline.run,
                id=f"run_{number}",
                revision=Revision(commit=str(number) * 40, branch=None, clean=number > 0),
            ),
            [one],
        )
        for number, one in enumerate([arm, arm, smaller])
    ]
    path = tmp_path / "history.html"
    path.write_text(history_html(history_of(runs, "ends_well")), encoding="utf-8")
    browser.show(driver, path, width=320, scripts=False)
    heights = [dot.rect["y"] for dot in find(driver, ".point .dot")]
    assert heights[0] == heights[1] > heights[2]
    assert len(find(driver, ".trend line")) == 1
    assert texts(driver, ".commit") == ["0000000*", "1111111", "2222222"]
    assert texts(driver, ".note") == ["D The dataset changed in run_2: 4 cases removed."]
    assert texts(driver, "#flaky td")[:3] == ["seat candidate", "ends_well", "2 of 6"]
    assert driver.execute_script("return document.documentElement.scrollWidth") <= 320
