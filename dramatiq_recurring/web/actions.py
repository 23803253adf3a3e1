"""What can be done to a chain. A GET asks, and a POST does it through `Control`."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime

from flask import Flask, abort, g, redirect, render_template, request
from flask.typing import ResponseReturnValue

from ..errors import BackendError, ChainNotFound
from ..operations import times
from ..operations.control import Control
from ..status import BackfillPlan
from . import access
from .formats import link, zone_or_utc
from .shared import Shared

#: The next page's address carries the key, and never the text, so a link can't put words in the dashboard's mouth.
OUTCOMES = {
    "pause": "Paused. A running pass will finish.",
    "resume": "Resumed.",
    "trigger": "Triggered. It runs once a worker and its lease are free.",
    "cancel": "Cancelled. The pass stops by its lease's next renewal.",
    "no-pass": "No pass was running, so nothing was cancelled.",
    "backfill": "The backfill has begun.",
    "cancel-backfill": "The backfill is cancelled. A running pass will finish.",
    "no-backfill": "No backfill was in progress, so nothing was cancelled.",
    "reschedule": "Rescheduled.",
    "end-override": "The chain is back on its own schedule.",
    "remove": "The chain is removed, with its state and history.",
}


class Actions:
    """Each action gives a key of `OUTCOMES` if it is other than its own name, or a plan that needs confirming."""

    def __init__(self, control: Control, shared: Shared) -> None:
        self._control, self._shared = control, shared
        self._actions: dict[str, Callable[[str, str], object]] = {
            "pause": lambda name, by: control.pause(name, _field("reason"), by=by),
            "resume": lambda name, by: control.resume(name, by=by),
            "trigger": lambda name, by: control.trigger(_step(name), self._time("at") if _field("at") else None, by=by),
            "cancel": lambda name, by: control.cancel(name, by=by) or "no-pass",
            "backfill": self._backfill,
            "cancel-backfill": lambda name, by: control.cancel_backfill(name, by=by) or "no-backfill",
            "reschedule": lambda name, by: control.reschedule(name, _field("schedule"), by=by),
            "end-override": lambda name, by: control.reschedule(name, None, by=by),
            "remove": lambda name, by: control.remove(name),
        }

    def add_to(self, app: Flask) -> None:
        app.add_url_rule("/chain/<action>", view_func=self.act, methods=["GET", "POST"])

    def act(self, action: str) -> ResponseReturnValue:
        if action not in self._actions:
            abort(404)
        access.require_acting(g.visitor)
        name = request.args.get("name", "")
        # `Control` would take a name that is no chain's as a pattern. A record that can't be read can still be removed.
        detail = None if action == "remove" else self._control.detail(name, exact=True)
        if detail is not None:
            g.now = detail.status.at

        def ask(error: str | None = None, plan: BackfillPlan | None = None) -> str:
            return render_template("ask.html", action=action, name=name, detail=detail, error=error, plan=plan)

        if request.method != "POST":
            return ask()
        # Typed times are in the zone that the form named, whatever the cookie has come to say since.
        g.zone = zone_or_utc(_field("zone") or g.zone.key)
        try:
            result = self._actions[action](name, g.visitor.name)
        except (ValueError, ChainNotFound) as error:
            return ask(str(error)), 400
        except BackendError as error:
            return ask(f"The backend failed, so this may or may not have been done. {error}"), 503
        if isinstance(result, BackfillPlan):
            return ask(plan=result)
        self._shared.expire()
        done = result if isinstance(result, str) else action
        return redirect(link("overview", done=done) if action == "remove" else link("chain", name=name, done=done), 303)

    def _backfill(self, name: str, by: str) -> BackfillPlan | None:
        dry_run = not _field("confirmed")
        plan = self._control.backfill(_step(name), self._time("start"), self._time("end"), dry_run=dry_run, by=by)
        return plan if dry_run else None

    def _time(self, field: str) -> datetime:
        label = "The time" if field == "at" else f"The {field}"
        moment = times.read(label, _field(field), g.zone, self._control.now)
        # The confirming form sends these back, so that "3d ago" still means what was counted.
        g.setdefault("times", {})[field] = moment.isoformat()
        return moment


def _field(name: str) -> str:
    return request.form.get(name, "").strip()


def _step(name: str) -> str:
    return f"{name}/{_field('step')}" if _field("step") else name
