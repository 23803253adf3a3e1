"""Plays moves on one chain through the public API, and tells the reference model what was asked and what ran."""

from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

from dramatiq import Retry
from dramatiq.middleware import Retries, Shutdown

from dramatiq_recurring import ChainNotFound, DeclarationError, PassCancelled, current_pass
from dramatiq_recurring.backends import MemoryBackend
from dramatiq_recurring.schedules import parse_duration
from tests.world import START, World

from .reference import RETRY_DELAY, Broken, Chain, Terms, require

HOUR = timedelta(hours=1)
LEASE = timedelta(minutes=2)
#: Long enough for the fleet to see that a worker has gone, and for the lease of one that was killed to end.
RESTART = timedelta(minutes=3)
#: A pass that takes hours would otherwise spend the test's time on renewing its lease.
SLOW_LEASE = "30h"
KEY = "acme"


@dataclass(frozen=True)
class Setup:
    """What stays the same throughout a history."""

    #: "declared", "run-time" or "sequence".
    kind: str
    start: str
    max_retries: int
    stop_on_failure: bool
    #: Whether passes may take hours. Otherwise they have the usual lease, and their workers may be killed.
    slow: bool


@dataclass(frozen=True)
class Code:
    """One version of the app."""

    schedule: str
    options: tuple = ()
    steps: str = "ab"
    #: "old", "renaming" while the new name has `renamed_from`, or "new".
    name: str = "old"
    step_name: str = "old"
    enabled: bool = True
    argument: int = 0

    @property
    def declared(self):
        """What tells it from another version. `renamed_from` doesn't."""
        return replace(self, name=self.name == "old", step_name=self.step_name == "old")


@cache
def offset(name, jitter):
    """The jitter of a chain that is first made under this name."""
    with World(MemoryBackend(), handoff=True) as world:
        app, (actor, _, key) = world.app(), name.partition(":")
        app.actor(lambda: None, actor_name=actor)
        app.recurring.declare(actor, "0 2 * * *", key=key or None, jitter=jitter)
        world.boot(app)
        return world.status(name).next_at - START - 2 * HOUR


def named(stem, phase):
    """An actor's or a sequence's name at that phase of a rename, and the option that goes with it."""
    return (stem if phase == "old" else f"{stem}2"), {"renamed_from": stem} if phase == "renaming" else {}


class Stage:
    """Each public method is a move. One that makes no sense at that moment does nothing."""

    def __init__(self, setup, schedule, options=()):
        self.setup = setup
        self.world = World(MemoryBackend(), handoff=True, start=datetime.fromisoformat(setup.start))
        self.control = self.world.control
        #: The chains that the product's may be. They differ where the docs leave a choice, and none means no chain.
        self.models = []
        #: Each live worker with its code, and every version that has been deployed, oldest first.
        self.workers, self.versions = [], []
        self.down_since = self.booted_at = self.now - RESTART
        #: What the next passes are to do, and the `scheduled_at` of those so far.
        self.scripts, self.ran = [], []
        self.in_pass, self.crashed, self.broken = False, None, None
        self.code = Code(self._schedule(schedule))
        for name, value in options:
            if self._sound(code := self._with(self.code, name, value), code):
                self.code = code
        #: What `schedule` was last given, for a run-time chain.
        self.given = replace(self.code, options=())
        self.start()
        self.schedule("argument", 0)

    @property
    def now(self):
        return self.world.clock.now

    def play(self, move, *arguments):
        getattr(self, move)(*arguments)
        if self.broken:
            raise self.broken
        self._tell("show", self._status(), self._name(), stirs=False)
        self._tell("wait", self._outcome_of, stirs=False)

    def finish(self):
        """Let everything that is still owed run."""
        self.scripts.clear()
        for move in [("start",), ("deploy", "enabled", True), ("resume",), ("wait", "13h")]:
            self.play(*move)

    def close(self):
        self.world.__exit__()

    # Time

    def wait(self, duration):
        if not self.in_pass:
            self.world.advance(duration)
        elif self.setup.slow and duration and len(self.workers) == 1:
            with self.world.frozen(self.workers[0][0]):
                self.world.advance(min(parse_duration(duration), 9 * HOUR))
            self.world.advance("1s")

    def approach(self, seconds):
        """Wait until that many seconds after the next pass is due."""
        status = self._status()
        gap = ((status and status.next_at) or self.now) + timedelta(seconds=seconds) - self.now
        self.wait(min(gap, 48 * HOUR) if gap > timedelta(0) else None)

    # Passes

    def script(self, ending, next_in=None, during=(), times=1):
        self.scripts += [(ending, next_in, during)] * times

    def _body(self, step, argument):
        if self.broken:
            return
        this, (ending, next_in, during) = (
            current_pass(),
            self.scripts.pop(0) if self.scripts else ("succeeded", None, ()),
        )
        if ending == "crashed" and self.setup.slow:
            ending = "interrupted"
        self.in_pass = True
        try:
            self._begin(this, step, argument)
            for move in during:
                self.play(*move)
            if next_in and step == self._terms().steps[-1] and ending in ("succeeded", "failed"):
                this.next_in(next_in)
                next_in = parse_duration(next_in)
            else:
                next_in = None
            ending = self._cancel() if ending == "cancelled" else ending
            if ending == "crashed":
                this.save(this.state)
                self._go_down(self.world.kill)
                self.crashed = self.now
            else:
                self._tell("end", ending, next_in)
        except Exception as error:
            # The worker would take it for the actor's own failure.
            self.broken = error
        finally:
            self.in_pass = False
        errors = {
            "failed": Retry(delay=RETRY_DELAY.seconds * 1000),
            "interrupted": Shutdown,
            "cancelled": PassCancelled,
        }
        if ending in errors:
            raise errors[ending]

    def _begin(self, this, step, argument):
        running, state = self._status().running, this.state or 0
        self.ran.append(this.scheduled_at)
        require(self.models, f"{this.chain} ran after it was removed.")
        self._tell("begin", running.cause, step, this.scheduled_at, this.attempt, state, this.last_success_at, argument)
        this.save(state + 1)

    def _cancel(self):
        if not self.models or not self.models[0].running:
            return "succeeded"
        require(self.control.cancel(self._name()), "The running pass was not there to cancel.")
        try:
            self.world.advance("3s")
        except PassCancelled:
            return "cancelled"
        raise Broken("The pass was not cancelled.")

    # Operators

    def pause(self):
        if self._status():
            self.control.pause(self._name())
            self._tell("pause")

    def resume(self):
        if self._status() and self._terms().enabled:
            self.control.resume(self._name())
            self._tell("resume")

    def trigger(self, step=None, which=None):
        """`which` picks a pass that has run, counting back from -1, or a past occurrence, counting back from 1."""
        if not self._status():
            return
        (name, step), at, answer = self._target(step), None, None
        if which is not None:
            choices = self.ran[which:] if which < 0 else self._occurrences()[-which:]
            if not choices:
                return
            at = choices[0]
        with suppress(ValueError):
            answer = self.control.trigger(name, at)
        if answer or self._terms().enabled:
            self._tell("trigger", step, at, answer)

    def backfill(self, step, hours, until):
        if not self._status():
            return
        (name, step), start, end, planned = self._target(step), self.now - hours * HOUR, self.now - until * HOUR, None
        with suppress(ValueError):
            planned = self.control.backfill(name, start, end).occurrences
        if planned or self._terms().enabled:
            self._tell("start_backfill", step, start, end, planned)

    def cancel_backfill(self):
        if self._status():
            self._tell("cancel_backfill", self.control.cancel_backfill(self._name()))

    def reschedule(self, schedule):
        if not self._status():
            return
        if schedule is None:
            self.control.reschedule(self._name(), None)
            self._tell("end_override")
            return
        text, accepted = self._schedule(schedule), False
        with suppress(ValueError):
            accepted = bool(self.control.reschedule(self._name(), text, timezone="UTC"))
        self._tell("reschedule", text, accepted)

    def remove(self, stale=False):
        """A declared chain is removed only while no worker is there to make it again."""
        if not self._status():
            return
        if self.setup.kind == "run-time":
            recurring, actor = self._web_process(stale)
            require(recurring.unschedule(actor, key=KEY), "There was no chain to unschedule.")
        elif self.workers or self.in_pass:
            return
        else:
            self._stay_down()
            self.control.remove(self._name(), force=True)
        self._tell("stir")
        self.models = []

    # The app

    def schedule(self, name, value, stale=False):
        """Make or edit the run-time chain, from a web process with the latest code or the one before."""
        if self.setup.kind != "run-time":
            return
        self._status()
        given, (recurring, actor) = self._with(self.given, name, value), self._web_process(stale)
        if not self._sound(self.code, given):
            return
        try:
            recurring.schedule(
                actor, given.schedule, key=KEY, args=[given.argument], enabled=given.enabled, **dict(given.options)
            )
        except DeclarationError as error:
            require("7 days ago" in str(error) or "ends_at" in str(error), f"It was refused: {error}")
            return
        self.given = given
        self._declare(making=True)

    def deploy(self, name, value, rolling=False):
        """Change the code. In a rolling deploy the old worker stays until the next one."""
        if self.setup.kind == "run-time" and name in ("schedule", "argument", "enabled"):
            self.schedule(name, value)
            return
        if name == "argument" or (name in ("steps", "step_name") and self.setup.kind != "sequence"):
            return
        while rolling and self.now == self.booted_at:
            self.world.advance("1s")  # Otherwise neither version would be the later.
        code = self._with(self.code, name, value)
        if code != self.code and self._sound(code, self.given):
            self._release(code, rolling)

    def roll_back(self, back=1):
        if len(self.versions) > back and self._sound(code := self.versions[-1 - back], self.given):
            self._release(code, rolling=False)

    def stop(self):
        if not self.in_pass:
            self._go_down(self.world.stop)

    def start(self):
        if not self.in_pass and not any(code for _, code in self.workers):
            self._release(self.code, rolling=False)

    def retire(self):
        """Deploy code that lacks the chain and its actors. The next deploy or start brings them back."""
        if not self.in_pass and not self.crashed:
            self.stop()
            self._stay_down()
            app = self.world.app([Retries()])
            app.actor(lambda: None, actor_name="other")
            self.workers.append((self.world.boot(app), None))

    def _release(self, code, rolling):
        # Code that the fleet has seen doesn't take over from a later version that is still up.
        seen = code.declared in [version.declared for version in self.versions]
        if not (rolling and not seen and any(code for _, code in self.workers)):
            if self.in_pass:
                return
            self.stop()
            self._stay_down()
        elif len(self.workers) > 1 and not self.in_pass:
            self.world.stop(self.workers.pop(0)[0])
        self._tell("stir")
        self.code, self.booted_at = code, self.now
        self.versions += [code] if self.versions[-1:] != [code] else []
        self.workers.append((self.world.boot(self._app(code)), code))
        self._declare(making=self.setup.kind != "run-time")
        self._tell("serve", True)
        if self.crashed:
            # A pass is over only when a worker has found it lost.
            self._tell("end", "crashed", None, self.crashed + LEASE)
            self.crashed = None
            self.world.advance()

    def _go_down(self, end):
        self._tell("serve", False)
        while self.workers:
            end(self.workers.pop()[0])
            self.down_since = self.now

    def _stay_down(self):
        if self.now < self.down_since + RESTART:
            self.world.advance(self.down_since + RESTART - self.now)

    def _app(self, code):
        setup, (name, renamed) = self.setup, named("job", code.name)
        config = None if code.enabled else Path(__file__).with_name("switched_off") / f"{setup.kind}-{name}.toml"
        lease = {"lease_ttl": SLOW_LEASE} if setup.slow else {}
        app, options = self.world.app([Retries()], config=config), dict(code.options) | renamed
        common = {"max_retries": setup.max_retries, **lease}
        if setup.kind == "sequence":
            steps = []
            for step in code.steps:
                step_name, step_renamed = named(step, code.step_name if step == "a" else "old")
                body = lambda step=step: self._body(step, 0)  # noqa: E731
                steps.append(app.actor(body, actor_name=step_name, **common, **step_renamed))
            app.recurring.sequence(name, code.schedule, steps, stop_on_failure=setup.stop_on_failure, **options)
            return app
        app.actor(lambda argument: self._body("job", argument), actor_name=name, **common, **options)
        if setup.kind == "declared":
            app.recurring.declare(name, code.schedule, args=[0])
        return app

    def _web_process(self, stale):
        code = self.versions[-2] if stale and len(self.versions) > 1 else self.code
        recurring = self._app(code).recurring
        recurring._store = self.control.store
        return recurring, named("job", code.name)[0]

    # From moves to values

    def _time(self, hours):
        """A second past the hour, so that a bound falls between an occurrence and its jitter."""
        return self.now.replace(minute=0, second=1, microsecond=0) + hours * HOUR

    def _schedule(self, schedule):
        """A number means a one-off in about that many hours, and a tuple one for the nth last occurrence."""
        if isinstance(schedule, tuple):
            past = self._occurrences() if self.models else []
            when = past[-schedule[0] :][0] - self.models[0].terms.offset if past else self.now
            return f"at {when.replace(microsecond=0).isoformat()}"
        return schedule if isinstance(schedule, str) else f"at {self._time(schedule).replace(second=0).isoformat()}"

    def _with(self, code, name, value):
        if name == "schedule":
            return replace(code, schedule=self._schedule(value))
        if name in ("name", "step_name"):
            return replace(code, **{name: "renaming" if getattr(code, name) == "old" else "new"})
        if name in ("steps", "enabled", "argument"):
            return replace(code, **{name: value})
        if value is not None and name in ("starts_at", "ends_at"):
            value = self._time(value)
        options = dict(code.options) | {name: value}
        return replace(code, options=tuple(sorted(item for item in options.items() if item[1] is not None)))

    def _sound(self, code, given):
        merged = dict(code.options) | dict(given.options)
        return all(
            options["starts_at"] < options["ends_at"]
            for options in (dict(code.options), merged)
            if {"starts_at", "ends_at"} <= options.keys()
        )

    def _name(self, phase=None):
        return named("job", phase or self.code.name)[0] + (f":{KEY}" if self.setup.kind == "run-time" else "")

    def _target(self, step):
        """The name of the chain or of one of its steps, and that step."""
        if self.setup.kind != "sequence" or step is None or step not in self.code.steps:
            return self._name(), None
        return f"{self._name()}/{named(step, self.code.step_name if step == 'a' else 'old')[0]}", step

    def _terms(self):
        code, setup = self.code, self.setup
        own = self.given if setup.kind == "run-time" else replace(code, argument=0)
        options = dict(code.options) | dict(own.options)
        jitter, lateness = options.pop("jitter", None), options.pop("max_lateness", None)
        return Terms(
            own.schedule,
            tuple(code.steps) if setup.kind == "sequence" else ("job",),
            setup.stop_on_failure and setup.kind == "sequence",
            setup.max_retries,
            offset=offset(self._name("old"), jitter) if jitter else timedelta(0),
            max_lateness=lateness and parse_duration(lateness),
            enabled=own.enabled,
            argument=own.argument,
            **options,
        )

    def _occurrences(self):
        model = self.models[0]
        past = (model.override or model.declared).between(self.now - 48 * HOUR, self.now - model.terms.offset)
        return [each + model.terms.offset for each in past]

    # The judge

    def _declare(self, making):
        if self.models:
            self._tell("declare", self._terms())
        elif making:
            self.models = [Chain(self.now, self._terms(), up=any(code for _, code in self.workers))]

    def _status(self):
        """None if there is no chain. A run-time one-off goes by itself, a week after it has run."""
        try:
            status = self.control.detail(self._name(), exact=True).status
        except ChainNotFound:
            if self.models:
                model = self.models[0]
                spent = model.declared.once and self.now - model.declared.once > timedelta(days=6)
                require(self.setup.kind == "run-time" and (spent or model.satisfied), "The chain has gone.")
            self.models = []
            return None
        return status

    def _outcome_of(self, triggered):
        with suppress(TimeoutError):
            return self.control.wait(triggered, "1us").outcome

    def _tell(self, event, *arguments, stirs=True):
        surviving, complaints = [], []
        for model in self.models:
            try:
                model.reach(self.now)
                surviving += [model, *(getattr(model, event)(*arguments) or ())]
            except Broken as complaint:
                complaints.append(complaint)
        if complaints and not surviving:
            raise Broken(" Or: ".join(dict.fromkeys(map(str, complaints))))
        self.models = surviving
        for model in surviving if stirs else ():
            model.stir()
