"""All the labels that have been given in a project, from its label store and its records."""

from __future__ import annotations

import functools
from collections.abc import Container, Iterable
from pathlib import Path

import attrs

from oloproof.calibration.labels import labels_by_item, on_same_scale, uncounted
from oloproof.calibration.trust import has_foreign_answer
from oloproof.model.errors import SetupError
from oloproof.model.run import Suite
from oloproof.model.spec import EvaluatorSpec
from oloproof.model.validation import Audit, Label, Validation
from oloproof.privacy import Masker
from oloproof.store import labels as stored
from oloproof.store.project import Project, read_config


def evaluators_of(suites: Iterable[Suite]) -> list[EvaluatorSpec]:
    return [spec for suite in suites for spec in (*suite.evaluators, *suite.pairwise)]


class GivenLabels:
    """A snapshot, read once. Reading it creates no file."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self.records = stored.read_validations(project.root)
        self.listed: list[stored.StoredLabel] = []
        """Every label in the store with its note, the good-or-bad ones too, oldest first."""
        self._judges: list[EvaluatorSpec] = []
        self._labels: dict[str, list[Label]] = {}
        self._samples: dict[str, list[tuple[Audit, set[str]]]] = {}
        if (project.store / stored.FILE_NAME).exists():
            with stored.LabelStore(project.store) as store:
                self.listed = store.listed()
                self._judges = store.judges()
                for judge in self._judges:
                    self._labels[judge.fingerprint] = store.labels(judge.fingerprint)
                    self._samples[judge.fingerprint] = store.samples(judge.fingerprint)

    @functools.cached_property
    def evaluators(self) -> list[EvaluatorSpec]:
        """Every version in the stored runs, newest first, then those known only from labels."""
        specs = evaluators_of(suite for _, suites in self.project.runs() for suite in suites)
        return list({(x.criterion, x.fingerprint): x for x in (*specs, *self._judges)}.values())

    def versions(self, criterion: str) -> list[EvaluatorSpec]:
        """The judges that have had this name, newest first."""
        return [spec for spec in self.evaluators if spec.is_judge and spec.criterion == criterion]

    def patterns(self) -> list[str]:
        """What `redact:` asked of any labelled run, which holds for the notes on it too."""
        patterns = [pattern for info, _ in self.project.runs() for pattern in info.redact]
        if self.listed:
            with stored.LabelStore(self.project.store) as store:
                patterns += store.patterns()
        return patterns

    def masker(self) -> Masker:
        """A label may come from any run, so it is masked as the project or any run asks."""
        return Masker([*read_config(self.project.root).redact, *self.patterns()])

    def record(self, judge: EvaluatorSpec) -> Validation | None:
        """The committed record of this version of a judge, or else the one under an older name."""
        own_last = sorted(self.records, key=lambda record: record.criterion == judge.criterion)
        records = {record.fingerprint: record for record in own_last}
        return next((records[known] for known in judge.fingerprints if known in records), None)

    def in_store(self, judge: EvaluatorSpec) -> list[Label]:
        """The labels that were given here, under this version of a judge."""
        return [label for known in judge.fingerprints for label in self._labels.get(known, ())]

    def committed(self, judge: EvaluatorSpec) -> list[Label]:
        """The labels in a judge's record that were not given again here."""
        record = self.record(judge)
        if record is None:
            return []
        if has_foreign_answer(judge, record):
            raise SetupError(
                f'the record of "{judge.criterion}" in {self.project.root / stored.FOLDER} has a '
                "label that the judge cannot give; restore the file, or delete it"
            )
        again = {(label.item, label.by) for label in self.in_store(judge)}
        return [x for x in (*record.labels, *record.reading) if (x.item, x.by) not in again]

    def of(self, judge: EvaluatorSpec) -> list[Label]:
        return list(dict.fromkeys([*self.committed(judge), *self.in_store(judge)]))

    def _sampled(self, judge: EvaluatorSpec) -> list[EvaluatorSpec]:
        """The store's versions of a judge, under its present name.

        A fingerprint leaves the name out, and the store has only the first that it saw.
        """
        return [
            attrs.evolve(other, criterion=judge.criterion)
            for other in self._judges
            if other.criterion == judge.criterion or judge.matches(other.fingerprint)
        ]

    def audits(self, judge: EvaluatorSpec) -> list[Audit]:
        """Every sample that was drawn under a judge's criterion, however far it was labelled."""
        committed = [x for record in on_same_scale(judge, self.records) for x in record.audits]
        versions = self._sampled(judge)
        return committed + [x for other in versions for x, _ in self._samples[other.fingerprint]]

    def commit(self, judge: EvaluatorSpec, record: Validation) -> Path:
        """Write a judge's record with its audits, for the user to commit."""
        # A label's place names a case, and no user's text is committed.
        record = attrs.evolve(
            self._with_audits(judge, record),
            labels=tuple(attrs.evolve(label, where="") for label in record.labels),
            reading=tuple(attrs.evolve(label, where="") for label in record.reading),
        )
        earlier = self.record(judge)
        if earlier and attrs.evolve(earlier, validated_at=record.validated_at) == record:
            record = earlier  # Nothing is new, so the file stays as it is.
        return stored.write_validation(self.project.root, record)

    def _with_audits(self, judge: EvaluatorSpec, record: Validation) -> Validation:
        """A new record, with the committed audits and the samples as far as they were labelled."""
        earlier = self.record(judge)
        found = {(audit.arm, audit.seed): audit for audit in (earlier.audits if earlier else ())}
        labelled = labels_by_item(judge, [*self.records, record])
        samples = (x for known in judge.fingerprints for x in self._samples.get(known, ()))
        for sample, labelled_here in samples:
            audit = _up_to_last_label(sample, labelled_here, labelled)
            old = found.get((audit.arm, audit.seed))
            is_larger = old is None or not old.draws or _extent(audit) > _extent(old)
            # A sample with no label yet is kept too, so that advice knows its sizes.
            if (audit.draws or audit.looks) and is_larger:
                found.pop((audit.arm, audit.seed), None)
                found[audit.arm, audit.seed] = audit
        return attrs.evolve(record, audits=tuple(found.values()))

    def for_the_gate(self, judges: Iterable[EvaluatorSpec]) -> list[Validation]:
        """The committed records, and the store's labels on these judges as records of their own.

        With those, a label speaks for its transcript as soon as it is given.
        """
        versions = {(x.criterion, x.fingerprint): x for one in judges for x in self._sampled(one)}
        fresh = (self._with_audits(x, uncounted(x, self.in_store(x))) for x in versions.values())
        return [*self.records, *fresh]


def _extent(audit: Audit) -> tuple[int, int]:
    return audit.n_verdicts, len(audit.draws)


def _up_to_last_label(sample: Audit, labelled_here: set[str], labelled: Container[str]) -> Audit:
    """Cut a sample after the last item that was labelled as part of it.

    Labels from other runs carry it on from there, but never past an item that nobody has reached.
    """
    firsts: dict[str, int] = {}
    for position, draw in enumerate(sample.draws, 1):
        firsts.setdefault(draw.item, position)
    end = max((position for item, position in firsts.items() if item in labelled_here), default=0)
    while end < len(sample.draws) and sample.draws[end].item in labelled:
        end += 1
    return attrs.evolve(sample, draws=sample.draws[:end])
