"""The example from a script: one run, a comparison, and turns as cases.

With --live a real model is the judge: by default llama3.1 on a local Ollama.
"""

import argparse
import sys
from pathlib import Path

from checks import TURN_CHECKS, baseline_turn, conversation_checks
from plans import Baseline, Candidate, HandoffRequested

from oloproof import OloproofError, evaluate, evaluate_comparison

HERE = Path(__file__).parent


def walk_through(judge):
    shared = {
        "dataset": HERE / "data/conversations.jsonl",
        "evaluators": conversation_checks(**judge),
        "stops_on": HandoffRequested,
    }

    print("# 1. Is the baseline good enough?\n")
    result = evaluate(system=Baseline, policy=HERE / "release.yaml", **shared)
    print(result)
    for case in result.failures()[:1]:
        outcome = case.judgments["plan_coherent"].outcome
        print(f"\nThe judge on {case.scenario.id}: {outcome.error or outcome.rationale}")

    print("\n# 2. Is the candidate better, and no worse elsewhere?\n")
    policy = HERE / "comparison.yaml"
    print(
        evaluate_comparison(
            candidate_system=Candidate, baseline_system=Baseline, policy=policy, **shared
        )
    )

    print("\n# 3. The baseline again, with each turn as a case and each conversation a cluster\n")
    turns, policy = HERE / "data/turns.jsonl", HERE / "turns.yaml"
    print(evaluate(system=baseline_turn, dataset=turns, evaluators=TURN_CHECKS, policy=policy))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--live", action="store_true", help="judge with a real model")
    parser.add_argument("--base-url", default="http://127.0.0.1:11434/v1")
    parser.add_argument("--model", default="llama3.1")
    options = parser.parse_args()
    live = {"provider": "openai_compatible", "base_url": options.base_url, "model": options.model}
    try:
        walk_through(live if options.live else {})
    except OloproofError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)


if __name__ == "__main__":
    main()
