"""A row says what a tool does, and the real one never runs in its place."""

import concurrent.futures
import inspect
import threading

import pytest
from model_server import played, server  # noqa: F401

import oloproof
from oloproof.systems import HttpChat, OpenAIChat

ran = []


@pytest.fixture(autouse=True)
def _nothing_has_run():
    ran.clear()


@oloproof.mockable
def pay(order: str, amount: int = 1) -> str:
    """Pay an order back."""
    ran.append(order)
    return "really paid"


@oloproof.mockable(name="pay")
async def pay_later(order: str) -> str:
    ran.append(order)
    return "really paid"


def ask(text):
    try:
        return pay(text)
    except RuntimeError as error:
        return f"failed: {error}"


def row(mock, *turns, tool="pay"):
    return {
        "input": {"turns": list(turns), **({"mocks": {tool: mock}} if mock is not None else {})}
    }


@pytest.fixture
def answers(tmp_path):
    def answers(session, *rows, **options):
        checks = ["conversation_completed"]
        result = oloproof.evaluate(
            system=lambda: session, dataset=list(rows), evaluators=checks, store=tmp_path, **options
        )
        return [[turn.answer for turn in case.conversation.turns] for case in result.cases()]

    return answers


def test_outside_a_conversation_the_tool_is_itself():
    assert (pay("A1"), ran) == ("really paid", ["A1"])
    assert str(inspect.signature(pay)) == "(order: str, amount: int = 1) -> str"
    assert (pay.__doc__, inspect.iscoroutinefunction(pay_later)) == ("Pay an order back.", True)


def test_a_list_is_for_successive_calls_and_its_last_entry_repeats(answers):
    mock = [{"error": "timed out"}, {"result": "paid"}]
    found = answers(ask, row(mock, "a", "b", "c"), row(None, "d"), repeats=2)
    assert sorted(found) == [["failed: timed out", "paid", "paid"]] * 2 + [["really paid"]] * 2
    assert ran == ["d", "d"]


def test_sixteen_conversations_at_once_each_have_their_own(answers):
    everyone = threading.Barrier(16, timeout=60)

    def ask(text):
        everyone.wait()
        return pay_later(text)

    rows = [row({"result": str(number)}, str(number)) for number in range(15)]
    found = answers(ask, *rows, row(None, "real"), concurrency=16)
    assert found == [[str(number)] for number in range(15)] + [["really paid"]]
    assert ran == ["real"]


def test_a_mock_reaches_a_session_that_was_entered_before_the_case_began(answers):
    class Session:
        async def __aenter__(self):
            return self

        async def __aexit__(self, *exception):
            pass

        async def ask(self, text):
            yield await pay_later(text)

    assert answers(Session(), row({"result": "paid"}, "a")) == [["paid"]]


def test_a_system_gets_the_mock_too(tmp_path):
    system = oloproof.system()(lambda given: {"answer": pay("A1")})
    checks = [oloproof.evaluators.Contains(criterion="mocked", text="mock")]
    rows = [row({"result": "a mock"}, "a")]
    result = oloproof.evaluate(system=system, dataset=rows, evaluators=checks, store=tmp_path)
    assert (result.metric("mocked").estimate, ran) == (1, [])


def test_a_thread_that_does_not_know_its_conversation_cannot_run_the_real_tool(answers):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # Its thread is then older than any conversation.
        with pytest.raises(oloproof.OloproofError, match="copy_context"):
            answers(lambda text: pool.submit(ask, text).result(), row({"result": "paid"}, "a"))
    assert not ran


def test_a_mock_of_a_tool_that_is_not_mockable_is_refused_before_any_case_is_played(answers):
    with pytest.raises(oloproof.OloproofError, match=r'mocks "paay".*not mockable.*"pay"'):
        answers(ask, row(None, "a"), row({"result": 1}, "b", tool="paay"))
    assert not ran


def test_a_mock_cannot_reach_a_service(answers, server):  # noqa: F811
    with pytest.raises(oloproof.OloproofError, match="runs no tool in this process"):
        answers(HttpChat(server.url), row({"result": 1}, "a"))
    every_tool = row({"error": "down"}, "a", tool="*")["input"]
    case = played(OpenAIChat(model="m", base_url=server.url), input=every_tool)
    assert ("runs no tool in this process" in case.error, server.requests) == (True, [])


def test_a_call_that_went_round_its_mock_stops_the_run(answers):
    reply = {"answer": "Paid.", "tool_calls": [{"name": "pay", "result": "really paid"}]}
    with pytest.raises(oloproof.OloproofError, match="not mockable"):
        answers(lambda text: reply, row({"error": "down"}, "a"))


@pytest.mark.parametrize(
    "mock", ["paid", [], {"reslt": 1}, {"result": 1, "error": "a"}, {"error": 1}]
)
def test_a_malformed_mock_is_refused(mock, answers):
    with pytest.raises(oloproof.OloproofError, match='the mock of "pay" must be'):
        answers(ask, row(mock, "a"))


def test_what_is_no_function_cannot_be_made_mockable():
    with pytest.raises(oloproof.OloproofError, match="below the framework's own decorator"):
        oloproof.mockable(object())


def test_an_error_is_of_the_class_that_the_real_tool_raises(answers):
    tool = oloproof.mockable(name="pay", raises=KeyError)(lambda: "really paid")

    def ask(text):
        try:
            return tool()
        except KeyError as error:
            return error.args[0]

    assert answers(ask, row({"error": "no such order"}, "a")) == [["no such order"]]


class Listing:
    """A session that says which functions are its tools, as the ready ones do."""

    def tool_functions(self):
        return {"pay": pay.__wrapped__}

    def ask(self, text):
        return pay.__wrapped__(text)


def test_a_bare_tool_is_not_taken_for_its_mockable_namesake(answers):
    with pytest.raises(oloproof.OloproofError, match=r'mocks "pay".*not mockable'):
        answers(Listing(), row({"result": 1}, "a"))
    assert not ran


def test_a_row_that_mocks_every_tool_is_missing_where_none_is_mockable():
    case = played(Listing(), input=row({"error": "down"}, "a", tool="*")["input"])
    assert ("none is mockable" in case.error, ran) == (True, [])
