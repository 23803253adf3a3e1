"""What can be done to a chain or a lease. A GET asks and says what would run, and a POST does it through `Control`."""

from collections.abc import Callable
from datetime import datetime

from flask import Flask, abort, g, redirect, render_template, request
from flask.typing import ResponseReturnValue

from ..errors import BackendError, ChainNotFound
from ..operations import previews, times
from ..operations.control import Control
from ..status import ChainStatus
from . import access
from .formats import both_clocks, link, zone_or_utc
from .shared import Shared

#: Carries a key of `OUTCOMES` to the next page, once. In the address, the key could be shared or made up.
OUTCOME_COOKIE = "recurring_done"
OUTCOMES = {
    "pause": "Paused. A running pass will finish.",
    "resume": "Resumed.",
    "trigger": "Triggered. It runs once a worker and its lease are free.",
    "cancel": "Cancelled. The pass stops by its lease's next renewal.",
    "no-pass": "That pass had ended, so nothing was cancelled.",
    "backfill": "The backfill has begun.",
    "cancel-backfill": "The backfill is cancelled. A running pass will finish.",
    "no-backfill": "No backfill was in progress, so nothing was cancelled.",
    "reschedule": "Rescheduled.",
    "end-override": "The chain is back on its own schedule.",
    "remove": "The chain is removed, with its state and history.",
    "release": "The old name is free.",
    "drop": "The messages are deleted.",
    "no-line": "No message was waiting, so nothing was deleted.",
}
#: The page that follows each action that has no chain's page to return to. These don't read a chain first either,
#: since a corrupt one can be removed, and `drop` names a lease.
_ENDS_AT = {"remove": "overview", "drop": "leases"}


class Actions:
    """Each action gives a key of `OUTCOMES` if that is other than its own name."""

    def __init__(self, app: Flask, control: Control, shared: Shared) -> None:
        self._control, self._shared = control, shared
        self._actions: dict[str, Callable[[str, str], object]] = {
            "pause": lambda name, by: control.pause(name, _field("reason"), by=by),
            "resume": lambda name, by: control.resume(name, by=by),
            "trigger": lambda name, by: control.trigger(_step(name), self._time("at") if _field("at") else None, by=by),
            "cancel": lambda name, by: (
                control.cancel(name, token=request.form.get("token", type=int), by=by) or "no-pass"
            ),
            "backfill": lambda name, by: control.backfill(_step(name), self._time("start"), self._time("end"), by=by),
            "cancel-backfill": lambda name, by: control.cancel_backfill(name, by=by) or "no-backfill",
            "reschedule": lambda name, by: control.reschedule(name, _field("schedule"), by=by),
            "end-override": lambda name, by: control.reschedule(name, None, by=by),
            "remove": lambda name, by: control.remove(name, force=bool(_field("force"))),
            "release": lambda name, by: control.release(_field("old")),
            "drop": lambda name, by: control.drop_waiting(name) or "no-line",
        }
        app.add_url_rule("/chain/<action>", view_func=self.act, methods=["GET", "POST"])
        app.add_url_rule("/lease/drop", view_func=self.act, methods=["GET", "POST"], defaults={"action": "drop"})

    def act(self, action: str) -> ResponseReturnValue:
        if action not in self._actions:
            abort(404)
        access.require_acting(request, g.visitor)
        name, chain, begun = request.args.get("name", ""), None, False
        # Typed times are in the zone that the form named, whatever the cookie has come to say since.
        g.zone = zone_or_utc(_field("zone") or g.zone.key)

        def ask(**context: object) -> str:
            return render_template("ask.html", action=action, name=name, chain=chain, **context)

        try:
            # This refuses a name that is no chain's, which `Control` would take as a pattern and act on many.
            if action not in _ENDS_AT:
                chain = self._control.detail(name, exact=True).status
                g.now = chain.at
            if request.method != "POST":
                return ask(**self._preview(action, chain) if chain else {})
            begun = True
            result = self._actions[action](name, g.visitor.name)
        except (ValueError, ChainNotFound) as error:
            if chain is None and not begun:
                raise
            # Times in the error go into the reader's zone, but a schedule's stay ISO, as they may be there to copy.
            when = both_clocks(chain.schedule if chain else "")
            cause = error if action == "reschedule" else times.rewritten(str(error), when)
            return ask(failure="Nothing was done.", cause=cause, refused=isinstance(error, ValueError)), 400
        except BackendError as error:
            failure = "This may or may not have been done" if begun else "Nothing was done"
            return ask(failure=f"{failure}, because the backend failed.", cause=error), 503
        self._shared.expire()
        response = redirect(link(_ENDS_AT[action]) if action in _ENDS_AT else link("chain", name=name), 303)
        done = result if isinstance(result, str) else action
        response.set_cookie(OUTCOME_COOKIE, done, 30, path=link("overview"), httponly=True, samesite="Strict")
        return response

    def _preview(self, action: str, chain: ChainStatus) -> dict[str, object]:
        """What would run, and the fields that would run just that: "3d ago" would mean another time by then."""
        control, when = self._control, both_clocks(chain.schedule)
        if action == "reschedule" and _field("schedule"):
            stored, said = previews.override(control, chain, _field("schedule"), None, when)
            return {"said": said, "fields": {"schedule": stored}}
        if action == "backfill" and _field("start"):
            name, start, end = _step(chain.name), self._time("start"), self._time("end")
            plan = control.backfill(name, start, end, dry_run=True)
            fields = {"start": start.isoformat(), "end": end.isoformat(), "step": _field("step")}
            return {"plan": plan, "warnings": list(previews.repeats(control, name, plan, when)), "fields": fields}
        return {}

    def _time(self, field: str) -> datetime:
        return times.read("The time" if field == "at" else f"The {field}", _field(field), g.zone, self._control.now)


def _field(name: str) -> str:
    return (request.form if request.method == "POST" else request.args).get(name, "").strip()


def _step(name: str) -> str:
    return f"{name}/{_field('step')}" if _field("step") else name
