import json

import browser
import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from oloproof.reports.files import write_report

pytestmark = pytest.mark.skipif(not browser.is_installed(), reason="needs chromium and its driver")


@pytest.fixture(scope="module")
def driver():
    with browser.start() as started:
        yield started


@pytest.fixture(scope="module")
def report(compared, tmp_path_factory):
    write_report(compared, "html", path := tmp_path_factory.mktemp("report") / "report.html")
    return path


@pytest.fixture
def page(driver, report):
    def show(**options):
        browser.show(driver, report, **options)
        WebDriverWait(driver, 10).until(lambda _: find(driver, ".chat"))
        return driver

    yield show
    assert driver.get_log("browser") == []


def find(within, selector):
    return within.find_elements("css selector", selector)


def texts(within, selector):
    return [element.text for element in find(within, selector)]


def test_the_gate_is_first_and_each_part_follows(page):
    driver = page()
    assert driver.find_element("tag name", "h1").text == "BLOCK exit 1"
    sections = [element.get_attribute("id") for element in find(driver, "header, section")]
    assert sections == ["gate", "rules", "metrics", "judges", "conversations"]
    slices = texts(driver, ".decision .name")[:2]
    assert slices == ["FAIL language=<u>de</u>", "PASS language=en"]
    assert texts(driver, ".turns .figure")[-2:] == ["1.00", "0.75"]
    assert "NOT VALID" in texts(driver, "#judges")[0]


def test_a_bar_is_inside_its_zone_exactly_where_the_interval_meets_the_rule(page):
    inside = [
        zone.rect["x"] <= find(row, ".bar")[0].rect["x"]
        for row in find(page(), ".decision")
        for zone in find(row, ".zone")
    ]
    assert inside == [False, True, False, True]  # The last is undecided for want of validation.


def test_users_text_stays_text_and_nothing_is_loaded(page, hostile):
    driver = page()
    assert driver.title.startswith("BLOCK")
    assert (len(find(driver, "script")), find(driver, "img, u, h3 b, [href^=http]")) == (2, [])
    shown = "return JSON.stringify(document.querySelector('.failed .assistant').textContent)"
    assert json.loads(driver.execute_script(shown)) == f"wrong {hostile}"
    assert driver.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_right_to_left_text_runs_right_to_left(page, arabic):
    first, second = find(page(), ".chat .user")[:2]
    assert first.text == arabic
    assert [x.value_of_css_property("direction") for x in (first, second)] == ["rtl", "ltr"]


def test_the_systems_stand_side_by_side_and_only_the_failing_turn_is_marked(page):
    old, new = (find(chat, ".turn") for chat in find(page(), ".chat"))
    assert [turn.rect["y"] for turn in old] == [turn.rect["y"] for turn in new]
    assert old[0].rect["x"] < new[0].rect["x"]
    assert ["failed" in turn.get_attribute("class") for turn in old + new] == [0, 0, 0, 1]


def test_the_list_is_searched_filtered_and_paged_by_keyboard(page):
    driver = page()

    def press(*keys):
        ActionChains(driver).send_keys(*keys).perform()
        return len(find(driver, "details"))

    assert press("/", "TOPIC119x") == 1
    assert press(*[Keys.BACKSPACE] * 9, Keys.TAB, Keys.TAB, Keys.ENTER) == 30
    assert texts(driver, "[aria-pressed=true]") == ["Got worse 30"]
    assert press("/", Keys.TAB, Keys.ENTER) == 50
    find(driver, "#more")[0].send_keys(Keys.ENTER)
    assert press(Keys.ENTER) == 100
    WebDriverWait(driver, 10).until(lambda _: find(driver, "details:nth-child(51) .chat"))


@pytest.mark.parametrize(("width", "font"), [(360, ""), (320, ""), (320, "20px monospace")])
def test_a_phone_needs_no_sideways_scrolling_whatever_its_font(page, width, font):
    driver = page(width=width)
    driver.execute_script("document.body.style.font = arguments[0]", font)
    assert driver.execute_script("return document.documentElement.scrollWidth") <= width
    old, new = find(driver, ".chat")
    assert old.rect["y"] < new.rect["y"]


def test_the_colours_follow_the_system_and_the_switch(page):
    def background(driver):
        return find(driver, "body")[0].value_of_css_property("background-color")

    light, dark = background(page()), background(driver := page(scheme="dark"))
    find(driver, "#theme")[0].click()
    assert light == background(driver) != dark
