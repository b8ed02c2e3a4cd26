import attrs
import pytest
from staged import SPEC, arm_of, beside, gate, policy_of
from workshop import shop  # noqa: F401


def decide(values, *rules, baseline=None, groups=None, tags=None, score_range=None, **settings):
    """The result for one value a case: True, False, a score, None (missing) or "n/a"."""
    letters = {None: "-", "n/a": "N"} | ({} if score_range else {True: "P", False: "F"})

    def trials(found):
        return [[letters.get(value, value)] for value in found]

    rows = {
        f"c{n}": {
            "group_id": str(groups[n]) if groups else None,
            "metadata": {"tag": tags[n]} if tags and tags[n] else {},
        }
        for n in range(len(values))
    }
    arm = arm_of(trials(values), specs=(attrs.evolve(SPEC, score_range=score_range),), rows=rows)
    arms = [arm, beside(arm, trials(baseline))] if baseline else [arm]
    return gate(arms, policy_of(*rules or [{"min": 0}], **settings))


@pytest.fixture(name="decide", scope="session")
def decide_fixture():
    return decide
