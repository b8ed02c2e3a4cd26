"""Evaluators by name: types that plugins offer, and those configured by plugins or in YAML."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from oloproof.evaluators.fingerprint import specify
from oloproof.evaluators.judges.base import names_a_file
from oloproof.files import Located, normal_word
from oloproof.model.codec import snapshot
from oloproof.model.errors import SetupError, describe
from oloproof.model.words import suggest
from oloproof.store.project import CONFIG_FILE


class Registry:
    """Each name has one owner, which errors name."""

    def __init__(self) -> None:
        self._types: dict[str, tuple[Any, str]] = {}
        self._configured: dict[str, tuple[Any, str]] = {}
        self._listed: list[Any] = []

    def add_types(self, types: Iterable[Any], owner: str) -> None:
        for kind in types:
            name = getattr(kind, "type_name", None)
            if not (isinstance(kind, type) and isinstance(name, str) and hasattr(kind, "evaluate")):
                raise SetupError(
                    f"{owner} offers {kind!r:.100} as an evaluator type; it must be a class "
                    "with a type_name and evaluate(subject)"
                )
            _claim(self._types, "evaluator type", name, kind, owner)

    def add_evaluators(self, configured: Iterable[Any], owner: str) -> None:
        for evaluator in configured:
            try:
                criterion = specify(evaluator).criterion
            except SetupError as error:
                raise SetupError(f"{owner}: {error}") from None
            _claim(self._configured, "criterion", criterion, evaluator, owner)

    def add_listed(self, listed: Located, root: Path) -> None:
        """The evaluators of oloproof.yaml, which are the default for every suite."""
        for entry in listed.items("evaluators"):
            evaluator = self._from_yaml(entry, root)
            self._listed.append(evaluator)
            self.add_evaluators([evaluator], entry.where)

    def _from_yaml(self, entry: Located, root: Path) -> Any:
        if isinstance(entry.value, str):
            try:
                return self._named(entry.value)
            except SetupError as error:
                raise entry.error(str(error)) from None
        keys = entry.keys("an evaluator")
        if (named := keys.pop("type", None)) is None:
            raise entry.error(f'an evaluator needs a "type"; {suggest("", self._types)}')
        name = str(named.value) if str(named.value) in self._types else normal_word(named.value)
        if name not in self._types:
            raise named.error(
                f'unknown evaluator type "{named.value}"; {suggest(name, self._types)}'
            )
        parameters = inspect.signature(self._types[name][0].__init__).parameters
        open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        arguments: dict[str, Any] = {}
        for key, value in keys.items():
            if key not in parameters and not open_ended:
                known = set(parameters) - {"self"}
                raise value.error(f'{name} takes no argument "{key}"; {suggest(key, known)}')
            if key == "evaluator" and name == "every_turn":
                arguments[key] = self._from_yaml(value, root)
            elif (key.endswith("_file") and isinstance(value.value, str)) or (
                key == "context" and names_a_file(value.value, root)
            ):
                arguments[key] = root / value.value
            else:
                arguments[key] = snapshot(value.value)
        try:
            return self._build(name, arguments)
        except SetupError as error:
            raise entry.error(str(error)) from None

    def _build(self, name: str, arguments: Mapping[str, Any]) -> Any:
        kind, owner = self._types[name]
        try:
            return kind(**arguments)
        except SetupError:
            raise
        except Exception as error:
            problem = f'evaluator type "{name}", from {owner}, cannot be set up: {describe(error)}'
            hint = f"; give its arguments in {CONFIG_FILE}, or pass an instance"
            raise SetupError(problem if arguments else problem + hint) from None

    def _named(self, name: str) -> Any:
        if name in self._configured:
            return self._configured[name][0]
        if name not in self._types:
            known = [*self._configured, *self._types]
            raise SetupError(f'no evaluator is called "{name}"; {suggest(name, known)}')
        return self._build(name, {})

    def resolve(self, wanted: Any) -> list[Any]:
        """Instances for a list of instances and names; for None, those of the YAML file."""
        if wanted is None:
            return list(self._listed)
        if isinstance(wanted, str) or not isinstance(wanted, Iterable):
            wanted = [wanted]
        return [self._named(item) if isinstance(item, str) else item for item in wanted]


def _claim(names: dict[str, tuple[Any, str]], what: str, name: str, thing: Any, owner: str) -> None:
    holder, first_owner = names.setdefault(name, (thing, owner))
    if holder is not thing:
        raise SetupError(
            f'{first_owner} and {owner} both define the {what} "{name}"; rename or remove one'
        )
