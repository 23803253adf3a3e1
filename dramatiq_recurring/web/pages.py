"""The pages that only read."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Generic, TypeVar

from flask import Flask, abort, g, render_template, request

from ..errors import BackendError, ChainNotFound
from ..operations import describing
from ..operations.control import Control
from ..status import Action, ChainDetail, PastPass
from . import plots, survey, timeline
from .actions import OUTCOMES
from .formats import here
from .shared import PATIENCE, Reading, Shared
from .survey import Group, Item, Survey, Unlisted
from .timeline import Timeline

T = TypeVar("T")

ROWS = 50
LANES = 40
SEARCH_LIMIT = 200


class Page(Generic[T]):
    """The part of a list that the request asks for. Past the end is the last part, since lists shrink."""

    def __init__(self, rows: Sequence[T], size: int) -> None:
        self.last = max((len(rows) + size - 1) // size, 1)
        self.number = min(max(request.args.get("page", 1, type=int), 1), self.last)
        self.rows = rows[(self.number - 1) * size : self.number * size]


class Pages:
    def __init__(self, control: Control, shared: Shared) -> None:
        self._control, self._shared = control, shared

    def add_to(self, app: Flask) -> None:
        app.add_url_rule("/", view_func=self.overview)
        for view in (self.timeline, self.chain, self.leases, self.workers):
            app.add_url_rule(f"/{view.__name__}", view_func=view)

    def overview(self) -> str:
        reading, findings = self._survey()
        if (found := reading.value) is None:
            return self._render("reading.html", reading)
        g.now = found.at
        counts, rows, unlisted = _chosen(found)
        return self._render(
            "overview.html",
            reading,
            findings=findings,
            total=counts[survey.ALL],
            unlisted=sum(each.size for each in unlisted),
            counts=counts,
            tags=_tags(counts),
            page=Page(rows, ROWS),
            any_chains=bool(found.items) or found.is_search,
        )

    def timeline(self) -> str:
        window = request.args.get("window")
        if window and window not in timeline.WINDOWS:
            abort(400, f"There is no window {window[:40]!r}. Choose from {', '.join(timeline.WINDOWS)}.")
        reading, _ = self._survey()
        if (found := reading.value) is None:
            return self._render("reading.html", reading)
        _, rows, unlisted = _chosen(found)
        page = Page(rows, LANES)
        window = window or timeline.fitting_window(page.rows)
        key = here(window=window, page=page.number)

        def draw() -> tuple[Timeline, float]:
            if key not in found.derived:
                found.derived[key] = Timeline(rows, page.rows, found.at, window, self._history, found.read, unlisted)
            return found.derived[key], reading.began

        drawn = self._shared.get(key, draw, wait=reading.took < PATIENCE)
        if drawn.value is None:
            return self._render("reading.html", drawn)
        picture, began = drawn.value
        g.now = picture.now
        return self._render(
            "timeline.html",
            replace(reading, began=began, error=reading.error or drawn.error),
            live=here(window=window),
            timeline=picture,
            windows=timeline.WINDOWS,
            slices=timeline.SLICES,
            page=page,
            any_chains=bool(found.items) or found.is_search,
        )

    def chain(self) -> str:
        name = request.args.get("name", "")

        def read() -> tuple[ChainDetail, list[PastPass | Action]]:
            return self._control.detail(name, exact=True), self._control.activity(name)

        # Someone who opens the page gets it live. The updates of tabs that stay open are shared.
        if "X-Refresh" in request.headers:
            reading = self._shared.get(("chain", name), read)
        else:
            reading = Reading(began=time.monotonic(), value=read())
        if reading.value is None:
            return self._render("reading.html", reading)
        detail, activity = reading.value
        passes = [item for item in activity if isinstance(item, PastPass)]
        if request.args.get("only") == "failures":
            activity = [past for past in passes if past.outcome in describing.BAD_OUTCOMES]
        g.now = detail.status.at
        return self._render(
            "chain.html",
            reading,
            detail=detail,
            chain=detail.status,
            passes=passes,
            page=Page(activity, ROWS),
            durations=plots.durations(passes, detail.warn_after),
            lateness=plots.lateness(passes),
        )

    def leases(self) -> str:
        reading, _ = self._survey()
        if (found := reading.value) is None:
            return self._render("reading.html", reading)
        g.now = found.at
        return self._render("leases.html", reading, rows=found.leases, page=Page(found.leases, ROWS))

    def workers(self) -> str:
        reading = self._shared.get("workers", lambda: (self._control.workers(), self._control.now()))
        if reading.value is None:
            return self._render("reading.html", reading)
        rows, g.now = reading.value
        return self._render("workers.html", reading, rows=rows, page=Page(rows, ROWS))

    def _survey(self) -> tuple[Reading[Survey], Sequence[object]]:
        """A large survey is taken seldom, but findings are cheap, so an outage still shows at once."""
        reading = self._shared.get("survey", lambda: Survey(self._control))
        search = request.args.get("q", "")
        if len(search) > SEARCH_LIMIT:
            abort(400, f"The search is over the limit of {SEARCH_LIMIT} characters.")
        if reading.value is not None and (wanted := reading.value.searcher(search)):
            reading = self._shared.get(("search", search), lambda: Survey(self._control, wanted))
        findings = self._shared.get("findings", self._control.findings, wait=reading.took < PATIENCE)
        return replace(reading, error=reading.error or findings.error), findings.value or ()

    def _history(self, name: str) -> list[PastPass]:
        try:
            return self._control.history(name)
        except ChainNotFound:
            return []

    def _render(self, template: str, reading: Reading[Any], **context: object) -> str:
        error = reading.error
        if error is not None and (reading.value is None or not isinstance(error, BackendError)):
            raise error
        frame = {
            "live": here(),
            "reading": reading,
            "age": timedelta(seconds=reading.age),
            "outcome": OUTCOMES.get(request.args.get("done", "")),
        }
        return render_template(template, **frame | context)


def _chosen(found: Survey) -> tuple[Counter[str], Sequence[Item | Group], list[Unlisted]]:
    """Counts what the request's actor and search match. Its state narrows the rows, and the chains that no row has."""
    actor, search, state = (request.args.get(name, "") for name in ("actor", "q", "state"))
    if state and state not in survey.TAGS:
        abort(400, f"There is no state {state[:40]!r}. Choose from {', '.join(survey.TAGS)}.")
    items, unlisted = found.find(actor, search), found.unlisted_of(actor)
    counts = survey.counts(items, unlisted)
    if state:
        return counts, [item for item in items if state in item.tags], [each for each in unlisted if state in each.tags]
    return (counts, found.rows, []) if items is found.items else (counts, items, unlisted)


def _tags(counts: dict[str, int]) -> list[str]:
    return [tag for tag in survey.TAGS if counts[tag] or tag in (*survey.STEADY_TAGS, request.args.get("state"))]
