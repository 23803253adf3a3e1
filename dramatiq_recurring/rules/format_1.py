"""Converts what releases up to 0.2 stored, as it is read. Nothing writes that format, and no other file knows it."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from . import cursors, grid
from .chain_records import (
    ActionEntry,
    Attempt,
    Backfill,
    Cause,
    Chain,
    Cursor,
    Entry,
    Intent,
    Kind,
    Order,
    Outcome,
    Spec,
    Step,
    StepState,
)
from .fleet_records import Listing
from .frozen import Frozen
from .kinds import DECLARED, KINDS, ONE_OFFS, OVERRIDES, RECURRING
from .records import Hold, Record
from .terms import Terms, jitter, layered, terms
from .units import MILLISECOND, NEVER

Json = dict[str, Any]
_T = TypeVar("_T", bound=Frozen)
#: A cursor, and the run of format 1 that it may have begun.
_Made = tuple[Cursor, Json | None]

#: Records under these keys are no longer needed.
OBSOLETE_KEYS = ("backfills", "census")
#: Where format 1 indexed run-time chains that needed no attention.
RESTING = "resting"
#: Why a record can't be written while a worker of that format holds it, which that worker could then not read.
HELD = "a worker of the previous release is running its pass"
_TERMS = frozenset(Terms.__struct_fields__)
#: Format 1 switched a chain off by pausing it with this reason.
_SWITCHED_OFF = "enabled = false in the jobs file"


def record(stored: Json) -> Record:
    old, carrier = stored.pop("chain", None), (stored.get("manifest") or {}).get("chains", {}).get("orders", "")
    # An override and a backfill were kept in a false manifest. A true one has digests for values.
    orders = json.loads(stored.pop("manifest")["chains"]["orders"]) if carrier.startswith("{") else {}
    opened = _convert(stored, Record)
    return opened if old is None else _with_chain(opened, old, orders, stored.get("paused_at", 0))


def entry(stored: Json) -> Entry:
    """A backfill's pass was stored as a trigger's, with a flag."""
    return _convert(stored | {"cause": Cause.BACKFILL} if stored.get("backfill") else stored, Entry)


def history(stored: Any) -> list[Entry | ActionEntry]:
    """What one slot holds. That of a renamed chain's old history has a list."""
    items = stored if isinstance(stored, list) else [stored]
    return [_convert(item, ActionEntry) if "action" in item else entry(item) for item in items]


def held(old: Record, new: Record, now: int) -> bool:
    """Whether writing `new` would convert a record under a worker that still holds it."""
    return old.hold is not None and old.hold.expires > now and new.hold is not None and new.token == old.token


def separate(chain: Chain, listing: Listing) -> Chain:
    """Format 1 copied its actor's terms into a run-time chain. Those that equal the actor's are taken as inherited."""
    own = {"catch_up": "once"} | json.loads(chain.spec.options or "{}")
    actors = {"catch_up": "once"} | layered("", listing.options)
    kept = {name: value for name, value in own.items() if name not in _TERMS or actors.get(name) != value}
    # Its cursors fit the terms that were copied. Noting those as last inherited makes `inherit` follow any change.
    had = json.dumps([own, {}])
    spec = replace(chain.spec, options=json.dumps(kept, sort_keys=True) if kept else "")
    return replace(chain, intent=replace(chain.intent, spec=spec, inherited=had))


def _convert(stored: Json, kind: type[_T]) -> _T:
    """Leaves out the fields that the present format lacks."""
    return msgspec.convert({name: stored[name] for name in stored.keys() & kind.__struct_fields__}, kind)


def _with_chain(opened: Record, old: Json, orders: Json, paused_at: int) -> Record:
    override, backfill, hold = orders.get("override"), orders.get("backfill"), opened.hold
    chain = _chain(old, override, paused_at, opened.token)
    late, held = jitter(chain, terms(chain)), _held_run(hold, old, backfill)
    made = [
        *_of_schedule(chain, old, override, late, _begun(old["run"], held)),
        *[(_of_trigger(run, late), run) for run in old.get("triggers", ())],
        *([(_of_backfill(backfill, chain.intent.pause, late), backfill["run"])] if backfill else []),
    ]
    for cursor, run in made:
        while cursors.find(chain, cursor.id):
            cursor = replace(cursor, id=cursor.id + 1)
        if run and _begun(run, held):
            cursor = _with_attempt(cursor, run, late if run is old["run"] else cursor.jitter)
        if hold and run and run is held:
            hold = replace(hold, cursor=cursor.id, cause=KINDS[cursor.kind].cause)
        chain = replace(chain, cursors=(*chain.cursors, cursor))
    return replace(opened, chain=_with_progress(chain, old, override), hold=hold)


def _chain(old: Json, override: Json | None, paused_at: int, token: int) -> Chain:
    """All but its cursors. An override had taken the place of the declared schedule in the spec."""
    since, paused, previous = old["since"], old.get("paused"), old.get("previous") or 0
    spec = old["spec"] | ({"schedule": override["declared"]} if override else {})
    options = json.loads(spec.get("options") or "{}") | {name: spec[name] for name in _TERMS & spec.keys()}
    spec["options"] = json.dumps(options, sort_keys=True) if options else ""
    spec["steps"] = [_convert(step, Step) for step in spec["steps"]]
    order = Order(override["schedule"], override["at"], override["by"]) if override else Order()
    pause = Order(None if paused == _SWITCHED_OFF else paused, paused_at or (0 if paused is None else since))
    marks = msgspec.convert(old.get("marks", {}), dict[str, StepState])
    chain = Chain(
        old["name"],
        Intent(_convert(spec, Spec), since, override=order, pause=pause),
        min(since, token or since),
        since,
        # A step that is owed an occurrence whose pass it had, rather than missed, has failed.
        marks={step: replace(mark, failing=(mark.owed or NEVER) <= previous) for step, mark in marks.items()},
        last=old.get("last") and entry(old["last"]),
        action=msgspec.convert(old.get("action"), ActionEntry | None),
        **{name: old[name] for name in ("recent", "passes", "missed", "retries", "retried") if name in old},
    )
    return replace(chain, previous=previous and previous - jitter(chain, terms(chain)))


def _held_run(hold: Hold | None, old: Json, backfill: Json | None) -> Json | None:
    """A hold didn't name its run, and a backfill's pass was held as a trigger's."""
    if hold is None or hold.cause is Cause.MESSAGE:
        return None
    runs = (
        [old["run"]] if hold.cause is Cause.SCHEDULE else [*old.get("triggers", ())[:1], backfill and backfill["run"]]
    )
    fitting = [run for run in runs if run and run["occurrence"] == hold.occurrence]
    return min(fitting, key=lambda run: (run["step"] != hold.step, run["due"] > hold.started), default=None)


def _begun(run: Json | None, held: Json | None) -> bool:
    return run is not None and bool(run is held or run.get("attempts") or run.get("done"))


def _of_schedule(chain: Chain, old: Json, override: Json | None, late: int, begun: bool) -> Iterator[_Made]:
    """The cursor of the schedule in force, and any for a pass that `next_in` asked for or beneath an override."""
    run, text = old["run"], old["spec"]["schedule"]
    cursor = _timetable(chain, OVERRIDES if override else DECLARED, text, old["phase"] - late)
    ended, gap = max(chain.since, chain.last.ended if chain.last else 0), cursors.delay(cursor)
    if run is None:
        # A one-off that its bounds have shut out may yet be let in.
        shut_out = chain.previous + late < cursor.anchor and not cursors.pending(chain, cursor, terms(chain))
        through = cursor.anchor - shut_out if cursor.kind in ONE_OFFS else max(ended - late, cursor.anchor)
        yield replace(cursor, through=through, closed=override is not None), None
    else:
        at, resume = run["occurrence"] - late, run.get("resume_after")
        through = resume - late if resume else at
        if begun and cursor.kind in ONE_OFFS and through < cursor.anchor:
            # The run began before the one-off was given, and is none of its own.
            yield cursor, None
            yield Cursor(chain.since, Kind.NEXT, at, anchor=at, closed=True), run
        elif begun:
            yield replace(cursor, through=through, anchor=max(ended, through) + gap if gap else cursor.anchor), run
        elif gap or (not resume and grid.Grid(text, cursor.anchor).has(at)):
            yield replace(cursor, through=at - 1, anchor=at if gap else cursor.anchor), None
        else:
            # An occurrence that is off the grid, or ahead of a backlog, is one that `next_in` asked for.
            yield replace(cursor, through=min(through, max(ended - late, chain.previous))), None
            yield Cursor(max(ended, resume or 0) + late + 1, Kind.NEXT, at + late - 1, anchor=at + late), None
    if override:
        # Format 1 dropped the phase when the declared schedule changed, and then counted from the last occurrence.
        anchor = override["phase"] - late if override.get("phase") else chain.previous or chain.since
        declared = _timetable(chain, DECLARED, override["declared"], anchor)
        if declared.kind is Kind.SCHEDULE:
            anchor = ended - late + gap if (gap := cursors.delay(declared)) else declared.anchor
            declared = replace(declared, through=max(chain.previous, override["at"] - late), anchor=anchor)
        yield declared, None


def _timetable(chain: Chain, kinds: tuple[Kind, Kind], schedule: str, anchor: int) -> Cursor:
    steady = grid.cadence(schedule)
    if steady.once is not None:
        return cursors.one_off(chain, chain.since, kinds[1], schedule, steady.once)
    return Cursor(chain.since, kinds[0], 0, schedule, anchor if steady.interval else 0)


def _of_trigger(run: Json, late: int) -> Cursor:
    kind, late = (Kind.RERUN, late) if run.get("rerun") else (Kind.TRIGGER, 0)
    at = run["occurrence"] - late
    return Cursor(run["due"], kind, at - 1, anchor=at, jitter=late, due=run["due"], steps=_steps(run))


def _of_backfill(order: Json, pause: Order, late: int) -> Cursor:
    run, steady, tally = order["run"], grid.cadence(order["schedule"]), _convert(order, Backfill)
    # A pause holds up only backfills whose ids are earlier than it, so the id must fall on the right side.
    id = order["at"]
    if pause.text is not None:
        id = max(id, pause.at + 1) if order.get("while_paused") else min(id, pause.at - MILLISECOND)
    # Its phase has the jitter that the chain had when it was asked for.
    late = late if steady.interval else order["phase"]
    anchor = steady.once or order["phase"] - late
    cursor = Cursor(id, Kind.BACKFILL, 0, order["schedule"], anchor, jitter=late, backfill=tally)
    if run is None:
        return replace(cursor, closed=True)
    # Format 1 ended a backfill by its count, and didn't store the bounds that cut it short, so the count gives its end.
    first = run["occurrence"] - late
    left = grid.Grid(cursor.schedule, anchor).between(first, tally.end - late - 1)
    last = max(islice(left, tally.total - tally.done), default=first)
    return replace(cursor, through=first - 1, until=last + 1, due=run["due"], steps=_steps(run))


def _steps(run: Json) -> tuple[str, ...]:
    return (run["step"],) if run.get("alone") else ()


def _with_attempt(cursor: Cursor, run: Json, late: int) -> Cursor:
    tries, losses = run.get("attempts", 0), run.get("losses", 0)
    attempt = Attempt(
        cursor.id,
        run["occurrence"] - late,
        run["due"],
        run["step"],
        late,
        run.get("missed", 0),
        tuple(run.get("done", ())),
        run.get("failing", False),
        tries,
        tries - losses,
        losses,
        Outcome.LOST if run.get("make_up") else Outcome.FAILED if tries else None,
        (run["next_in"], 0) if run.get("next_in") else None,
        run.get("trace", ""),
    )
    scheduled = KINDS[cursor.kind].cause is Cause.SCHEDULE
    return replace(cursor, attempt=attempt, through=cursor.through if scheduled else attempt.occurrence)


def _with_progress(chain: Chain, old: Json, override: Json | None) -> Chain:
    """Adds what follows from the cursors: the latest occurrence, and those that are not to run again."""
    run, ours, [declared] = old["run"], chain.cursors[0], cursors.of_kinds(chain, *DECLARED)
    owed = min([mark.owed for mark in chain.marks.values() if mark.owed], default=NEVER)
    if chain.previous and (recurring := [each for each in chain.cursors if each.kind in RECURRING]):
        # Format 1 knew only the first occurrence that still lacks a success. Those before it are taken to have had one.
        late = jitter(chain, terms(chain))
        start, end = min(chain.created - late, chain.previous), min(chain.previous + 1, owed - late)
        # The declared schedule had its passes until a recurring override took its place, and the override from then on.
        until = min(end, override["at"] - late) if override and ours.kind is Kind.OVERRIDE else end
        streaks = [
            grid.Grid(c.schedule, c.anchor, *(start, until) if c is declared else (until, end)) for c in recurring
        ]
        if chain.previous < end and not any(each.has(chain.previous) for each in streaks):
            # The latest pass was for a schedule that has been replaced since.
            streaks.append(grid.Grid("", chain.previous, chain.previous, end))
        chain = replace(chain, streaks=tuple(streaks))
    if ours.attempt is not None:
        chain = replace(chain, previous=max(chain.previous, ours.attempt.occurrence))
    elif run is not None:
        chain = replace(chain, just_missed=run.get("missed", 0))
    had_pass = declared.anchor <= min(old.get("previous") or 0, override["at"] if override else declared.through)
    moved = ours.closed or (ours.kind is Kind.MOVED and ours.attempt is not None)
    spent = moved or (had_pass and owed == NEVER and not declared.attempt)
    return replace(chain, done=(declared.anchor,)) if declared.kind is Kind.ONE_OFF and spent else chain
