"""The pages that only read."""

import time
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any, Generic, TypeVar

from flask import Flask, Response, abort, g, render_template, request

from ..errors import BackendError
from ..operations import selection, words
from ..operations.control import Control
from ..operations.overview import Crowd
from ..rules.chain_records import BADLY
from ..status import Action, ChainDetail, ChainStatus, PastPass
from . import plots, timeline
from .actions import OUTCOME_COOKIE, OUTCOMES
from .formats import here, link
from .shared import PATIENCE, Reading, Shared
from .survey import Row, Survey
from .timeline import Timeline

T = TypeVar("T")

ROWS = 50
LANES = 40
ENTRIES = 10
SEARCH_LIMIT = 200
#: The filters that are shown even when no chain has them, so that the row of filters doesn't shift between updates.
_STEADY = (selection.PROBLEMS, selection.FAILING, "running", "waiting", "paused", "scheduled")
_TAGS = tuple(dict.fromkeys([*_STEADY, *selection.STATES]))


class Page(Generic[T]):
    """The part of a list that the request asks for. Past the end is the last part, since lists shrink."""

    def __init__(self, rows: Sequence[T], size: int) -> None:
        self.last = max((len(rows) + size - 1) // size, 1)
        self.number = min(max(request.args.get("page", 1, type=int), 1), self.last)
        first = (self.number - 1) * size
        self.rows, self.others = rows[first : first + size], [*rows[:first], *rows[first + size :]]


class _NotYet(Exception):
    """A page needs a reading that has never ended."""


class Pages:
    def __init__(self, app: Flask, control: Control, shared: Shared) -> None:
        self._control, self._shared = control, shared
        app.add_url_rule("/", view_func=self.overview)
        for view in (self.timeline, self.chain, self.leases, self.lease, self.workers):
            app.add_url_rule(f"/{view.__name__}", view_func=view)
        app.register_error_handler(_NotYet, lambda _: self._render("reading.html", g.now))

    def overview(self) -> Response:
        found = _value(self._survey())
        counts, rows, crowds = self._chosen(found)
        tags = [tag for tag in _TAGS if counts[tag] or tag in (*_STEADY, request.args.get("state"))]
        page = Page(rows, ROWS)
        return self._render("overview.html", found.at, survey=found, counts=counts, crowds=crowds, tags=tags, page=page)

    def timeline(self) -> Response:
        window = request.args.get("window")
        if window and window not in timeline.WINDOWS:
            abort(400, f"There is no window {window[:40]!r}. Choose from {', '.join(timeline.WINDOWS)}.")
        found = _value(basis := self._survey())
        _, rows, crowds = self._chosen(found)
        page = Page(rows, LANES)
        window = window or timeline.fitting_window(page.rows)
        draw = partial(Timeline, self._control, found, page.rows, [*page.others, *crowds], window)
        drawn = _value(self._shared.get(here(window=window, page=page.number), draw, basis=basis))
        context = {"live": here(window=window), "windows": timeline.WINDOWS, "slices": timeline.SLICES}
        return self._render("timeline.html", drawn.now, survey=found, timeline=drawn, page=page, **context)

    def chain(self) -> Response:
        name = request.args.get("name", "")

        def read() -> tuple[ChainDetail, list[PastPass | Action]]:
            detail = self._control.detail(name)
            return detail, self._control.activity(detail.status.name)

        # Someone who opens the page gets it live. The updates of tabs that stay open are shared.
        now = "X-Refresh" not in request.headers
        detail, activity = _value(Reading(read(), time.monotonic()) if now else self._shared.get(("chain", name), read))
        passes = [item for item in activity if isinstance(item, PastPass)]
        if request.args.get("only") == "failures":
            activity = [past for past in passes if past.outcome in BADLY]
        drawn = {"durations": plots.durations(passes, detail.warn_after), "lateness": plots.lateness(passes)}
        page = Page(activity, ENTRIES)
        return self._render("chain.html", detail.status.at, detail=detail, passes=passes, page=page, **drawn)

    def leases(self) -> Response:
        found = _value(self._survey())
        # A lease names its holder's actor, and only the chain that is running says whose pass that is.
        running = {(it.worker, it.actor, it.started_at): chain.name for chain in found.chains if (it := chain.running)}
        page = Page(selection.leases(found.leases, _search()), ROWS)
        return self._render("leases.html", found.at, leases=found.leases, running=running, page=page)

    def lease(self) -> Response:
        name = request.args.get("name", "")
        line = _value(self._shared.get(("lease", name), partial(self._control.waiting, name, ROWS)))
        found = _value(self._survey())
        lease = next((each for each in found.leases if name in (each.name, words.lease(each.name))), None)
        return self._render("lease.html", found.at, name=lease.name if lease else name, lease=lease, line=line)

    def workers(self) -> Response:
        rows, now = _value(self._shared.get("workers", lambda: (self._control.workers(), self._control.now())))
        return self._render("workers.html", now, rows=rows, page=Page(rows, ROWS))

    def _survey(self) -> Reading[Survey]:
        return self._shared.get("survey", lambda: Survey(self._control))

    def _chosen(self, found: Survey) -> tuple[Counter[str], Sequence[Row], list[Crowd]]:
        """What the request's actor, search and state leave of a survey: counts, rows, and crowds that are in no row.

        The counts ignore the state, since they label the links to the other states.
        """
        actor, state, search = request.args.get("actor", ""), request.args.get("state", ""), _search()
        if state and state not in _TAGS:
            abort(400, f"There is no state {state[:40]!r}. Choose from {', '.join(_TAGS)}.")
        if not (actor or state or search):
            return found.counts, found.rows, []
        chains, crowds = found.chains, [crowd for crowd in found.crowds if actor in ("", crowd.actor)]
        if search:
            chains, crowds = found.search(search, self._look_up(search, crowds) if crowds else ()), []
        if actor:
            chains = [chain for chain in chains if chain.run_time and chain.steps[0] == actor]
        state = state or selection.ALL
        return (
            selection.counts(chains, crowds),
            [chain for chain in chains if state in selection.tags(chain)],
            [crowd for crowd in crowds if state in selection.tags(crowd)],
        )

    def _look_up(self, search: str, crowds: list[Crowd]) -> list[ChainStatus]:
        actors = frozenset(crowd.actor for crowd in crowds)
        return _value(self._shared.get((search, actors), lambda: selection.look_up(self._control, search, actors)))

    def _render(self, template: str, now: datetime, **context: Any) -> Response:
        """Every page also reads the findings. They are cheap and so read often, which shows an outage at once."""
        g.now = now
        quick = all(reading.took < PATIENCE for reading in g.get("readings", ()))
        probe = self._shared.get("findings", lambda: selection.findings(self._control), wait=quick)
        done = None if "X-Refresh" in request.headers else request.cookies.get(OUTCOME_COOKIE)
        frame = {"live": here(), "findings": probe.value or (), "outage": probe.error, "verdict": selection.verdict}
        response = Response(render_template(template, outcome=OUTCOMES.get(done or ""), **frame | context))
        if done:
            response.delete_cookie(OUTCOME_COOKIE, link("overview"))
        return response


def _value(reading: Reading[T]) -> T:
    """The latest value, which outlasts an outage. The page's frame says how old its readings are."""
    if reading.error is not None and (reading.value is None or not isinstance(reading.error, BackendError)):
        raise reading.error
    if reading.value is None:
        raise _NotYet
    g.setdefault("readings", []).append(reading)
    return reading.value


def _search() -> str:
    search = request.args.get("q", "").strip()
    if len(search) > SEARCH_LIMIT:
        abort(400, f"The search is over the limit of {SEARCH_LIMIT} characters.")
    return search
