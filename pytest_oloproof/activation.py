"""Register the plugin's parts, for a plain run, an xdist controller or an xdist worker."""

from __future__ import annotations

import pytest

from oloproof.engine.journal import store_failed_start
from oloproof.engine.stop import Stop
from oloproof.model.errors import OloproofError, SetupError
from oloproof.providers import Models
from pytest_oloproof.async_fixtures import FixtureLoops
from pytest_oloproof.collect import Collection
from pytest_oloproof.options import is_dry, read_options
from pytest_oloproof.outcomes import Outcomes
from pytest_oloproof.plugin import used_store
from pytest_oloproof.runloop import RunLoop
from pytest_oloproof.runtest import Runner
from pytest_oloproof.session import Controller
from pytest_oloproof.summary import Conclusion
from pytest_oloproof.unwanted import PassOver
from pytest_oloproof.xdist.worker import Worker


def register_parts(config: pytest.Config) -> Collection:
    stop = Stop()
    try:
        options = read_options(config)
        kind = Worker if hasattr(config, "workerinput") else Controller
        director: Worker | Controller = kind(config, options, stop)
        models = Models(
            options.judge,
            options.project.store if options.cache else None,
            check_keys=not options.dry,
            prices=options.settings.prices,
            on_usage=director.add,
        )
    except OloproofError as error:
        if not (is_dry(config) or config.option.oloproof_resume) and (store := used_store(config)):
            store_failed_start(store, str(error))
        if isinstance(error, SetupError):
            raise pytest.UsageError(str(error)) from None
        pytest.exit(f"oloproof: {error}", error.exit_code)
    loops = FixtureLoops()
    collection = Collection(config, options, director.terms, models, director, loops)
    outcomes = Outcomes(options, stop)
    runner = Runner(options, director.terms, director, outcomes, loops, stop)
    queue = director.items if isinstance(director, Worker) else None
    parts = {
        "collection": collection,
        "runner": runner,
        "outcomes": outcomes,
        "director": director,
    }
    if isinstance(director, Controller):
        parts["conclusion"] = Conclusion(config, options, director, stop)
    if director.terms.is_limited and not options.dry:
        parts["pass-over"] = PassOver(runner)
    # The last to be registered is the outermost, so playing has ended before the run is decided.
    parts["loop"] = RunLoop(options, director.terms, director, collection, runner, models, queue)
    for name, part in parts.items():
        config.pluginmanager.register(part, f"oloproof-{name}")
    return collection
