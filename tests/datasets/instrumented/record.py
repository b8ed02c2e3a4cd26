"""Trace the shop assistant with real instrumentation: `python record.py TRACER FAMILY FOLDER`.

Writes TRACER-APP-PARENT.json for each application of the family. PARENT says what stands around
each turn: `none`, a `bare` span, or a span with the turn's input and output (`io`).
"""

import contextlib
import importlib
import json
import os
import sys
import tempfile
from pathlib import Path

import shop_apps
import shop_model

QUESTIONS = ("Where is order 17?", "Thanks a lot")
FAMILIES = {
    "openai": ("chat", "chat_streamed", "responses"),
    "anthropic": ("claude",),
    "langchain": ("langgraph", "langgraph_streamed", "retrieval"),
    "agents": ("agents_sdk", "agents_sdk_handoff"),
}
INSTRUMENTORS = {
    ("openinference", "openai"): "openinference.instrumentation.openai.OpenAI",
    ("openinference", "anthropic"): "openinference.instrumentation.anthropic.Anthropic",
    ("openinference", "langchain"): "openinference.instrumentation.langchain.LangChain",
    ("openinference", "agents"): "openinference.instrumentation.openai_agents.OpenAIAgents",
    ("otel", "openai"): "opentelemetry.instrumentation.openai_v2.OpenAI",
    ("otel", "anthropic"): "opentelemetry.instrumentation.anthropic.Anthropic",
    ("otel", "langchain"): "opentelemetry.instrumentation.langchain.Langchain",
    ("otel", "agents"): "opentelemetry.instrumentation.openai_agents.OpenAIAgents",
}


class Mlflow:
    def __init__(self, family, folder):
        import mlflow

        self.mlflow = mlflow
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment(
            experiment_id=mlflow.create_experiment("shop", artifact_location=f"{folder}/files")
        )
        getattr(mlflow, "openai" if family == "agents" else family).autolog()
        self.seen = set()

    def turn(self, ask, text, parent):
        with self.mlflow.tracing.context(session_id="s1"):
            if parent == "none":
                ask(text)
                return
            with self.mlflow.start_span("turn") as span:
                answer = ask(text)
                if parent == "io":
                    span.set_inputs({"question": text})
                    span.set_outputs(answer)

    def export(self):
        traces = self.mlflow.search_traces(return_type="list", flush=True)
        new = [trace.to_dict() for trace in traces if trace.info.trace_id not in self.seen]
        self.seen.update(trace.info.trace_id for trace in traces)
        for trace in new:  # These name the machine, its user and its paths.
            trace["info"]["tags"] = {}
            labels = trace["info"]["trace_metadata"]
            trace["info"]["trace_metadata"] = {k: v for k, v in labels.items() if "session" in k}
        return new


class OpenTelemetry:
    def __init__(self, instrumentor):
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider, export
        from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

        self.spans = InMemorySpanExporter()
        provider = TracerProvider(resource=Resource({"session.id": "s1"}))
        provider.add_span_processor(export.SimpleSpanProcessor(self.spans))
        trace.set_tracer_provider(provider)
        self.tracer = provider.get_tracer("shop")
        module, _, name = instrumentor.rpartition(".")
        kind = getattr(importlib.import_module(module), f"{name}Instrumentor")
        kind().instrument(tracer_provider=provider, skip_dep_check=True)

    def turn(self, ask, text, parent):
        around = self.tracer.start_as_current_span("POST /chat")
        with contextlib.nullcontext() if parent == "none" else around as span:
            answer = ask(text)
            if parent == "io":
                span.set_attributes({"input.value": text, "output.value": answer})

    def export(self):
        from google.protobuf.json_format import MessageToDict
        from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans

        found = MessageToDict(encode_spans(self.spans.get_finished_spans()))
        self.spans.clear()
        return found


def main(name, family, output):
    os.environ.update(
        MLFLOW_DISABLE_TELEMETRY="true",
        LANGSMITH_TRACING="false",
        OTEL_SEMCONV_STABILITY_OPT_IN="gen_ai_latest_experimental",
        OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT="span_only",
    )
    if family == "agents":
        import agents

        agents.set_trace_processors([])  # The default one uploads.
    url = shop_model.serve()
    with tempfile.TemporaryDirectory() as folder:
        if name == "mlflow":
            tracer = Mlflow(family, folder)
        else:
            tracer = OpenTelemetry(INSTRUMENTORS[name, family])
        for app in FAMILIES[family]:
            if (name, app) == ("otel", "responses"):
                continue  # This instrumentation does not trace that API.
            for parent in ("none", "bare", "io"):
                ask = getattr(shop_apps, app)(url)
                for question in QUESTIONS:
                    tracer.turn(ask, question, parent)
                Path(output, f"{name}-{app}-{parent}.json").write_text(json.dumps(tracer.export()))


if __name__ == "__main__":
    main(*sys.argv[1:])
