"""These tests need the real frameworks, so only `make test-frameworks` collects them."""

import os

import pytest

if os.environ.get("OLOPROOF_TEST_FRAMEWORKS"):
    # Nothing may leave this machine: no traces, and no request to a hosted model.
    os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"
    os.environ["LANGSMITH_TRACING"] = "false"
    os.environ["LANGCHAIN_TRACING_V2"] = "false"
    os.environ["LOGFIRE_SEND_TO_LOGFIRE"] = "false"
    os.environ["OTEL_SDK_DISABLED"] = "true"
    os.environ["PYDANTIC_AI_NO_BANNER"] = "1"
    os.environ["NO_PROXY"] = "127.0.0.1,localhost"
    os.environ["OPENAI_API_KEY"] = "key-for-the-loopback-model"
else:
    collect_ignore_glob = ["*.py"]


@pytest.fixture(scope="session", autouse=True)
def model():
    """The loopback model, which is where OpenAI's clients go unless they are told otherwise."""
    from frameworks.refund_model import answer
    from model_server import ModelServer

    with ModelServer() as server, pytest.MonkeyPatch.context() as patch:
        server.script(answer)
        patch.setenv("OPENAI_BASE_URL", server.url)
        yield server


@pytest.fixture(scope="session")
def service(model):
    """The URL of the refund agent as a FastAPI service."""
    from frameworks.refund_agents import fastapi_service, serving

    with serving(fastapi_service()) as origin:
        yield origin


@pytest.fixture
def play(tmp_path):
    """Play one script against a session, and give its recording."""
    import oloproof

    def play(session, *turns, history=None, **options):
        given = {"turns": list(turns), **({"history": history} if history else {})}
        result = oloproof.evaluate(
            system=lambda: session,
            dataset=[{"input": given}],
            evaluators=["conversation_completed"],
            store=tmp_path,
            **options,
        )
        (case,) = result.cases()
        assert case.error is None, case.error
        return case.conversation

    return play
