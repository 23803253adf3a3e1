"""Who takes part: the commands that each one runs, and the settings that the report states."""

import shutil
import sys
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.load import PROCESSES
from tests.servers import MissingServer, Postgres, RabbitMQ, Redis

HERE = Path(__file__).parent
Command = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Contender:
    name: str
    label: str
    settings: str
    workers: tuple[Command, ...]
    register: Command | None = None  # Runs once, to its end.
    scheduler: Command | None = None  # Runs beside the workers.
    broker: type[Redis | RabbitMQ] = Redis
    backend: type[Redis | Postgres] | None = None
    module: str | None = None
    revision: str | None = None  # Of our package, if not the working tree's.

    @property
    def is_ours(self) -> bool:
        return self.backend is not None

    def at(self, revision: str) -> "Contender":
        return replace(self, name=f"{self.name}@{revision}", label=f"{self.label}, at {revision}", revision=revision)

    def running(self, app: str, *, processes: int = PROCESSES, commands: int = 1) -> "Contender":
        """The same, with another app on its workers."""
        return replace(self, workers=(dramatiq(app, processes),) * commands)

    def why_unavailable(self) -> str | None:
        if self.module and not find_spec(self.module):
            return f"{self.module} is not installed. Run `pip install -r benchmarks/requirements.txt`."
        if self is BULLMQ and not shutil.which("node"):
            return "Node is not installed."
        if self is BULLMQ and not (HERE / "node_modules" / "bullmq").exists():
            return "bullmq is not installed. Run `npm install --prefix benchmarks`."
        try:
            # Making a server only looks for its program.
            self.broker()
            if self.backend:
                self.backend()
        except MissingServer as error:
            return str(error)
        return None


def python(module: str, *arguments: str) -> Command:
    return (sys.executable, "-m", module, *arguments)


def dramatiq(app: str, processes: int = PROCESSES) -> Command:
    return python("dramatiq", f"benchmarks.apps.{app}", "--processes", str(processes))


def _celery(*arguments: str) -> Command:
    return python("celery", "--app", "benchmarks.apps.with_celery", *arguments)


def celery_worker(processes: int) -> Command:
    return _celery(
        "worker", f"--concurrency={processes}", "--without-gossip", "--without-mingle", "--without-heartbeat"
    )


def _node(role: str) -> Command:
    return ("node", str(HERE / "apps" / "bullmq.js"), role)


_OURS = {"workers": (dramatiq("ours"),), "register": python("benchmarks.apps.ours")}

OURS_REDIS = Contender(
    name="ours-redis",
    label="ours, Redis",
    settings="default settings, with leases and history; one Redis is both broker and backend",
    backend=Redis,
    **_OURS,
)
OURS_POSTGRES = Contender(
    name="ours-postgres",
    label="ours, Postgres",
    settings="default settings; Redis broker; Postgres backend with fsync and synchronous commit on",
    backend=Postgres,
    **_OURS,
)
OURS_RABBITMQ = Contender(
    name="ours-rabbitmq",
    label="ours, RabbitMQ",
    settings="default settings; RabbitMQ broker; Redis backend",
    broker=RabbitMQ,
    backend=Redis,
    module="pika",
    **_OURS,
)
PLAIN = Contender(
    name="plain",
    label="plain Dramatiq",
    settings="default settings and middleware",
    workers=(dramatiq("plain"),),
)
BY_HAND = Contender(
    name="by-hand",
    label="hand-written chain",
    settings="default Dramatiq; the actor sends its successor with a delay, at a fixed rate; no lock",
    workers=(dramatiq("by_hand"),),
    register=python("benchmarks.apps.by_hand"),
)
APSCHEDULER = Contender(
    name="apscheduler",
    label="APScheduler",
    settings="an extra process with the default memory store and thread pool, sending to default Dramatiq; no lock",
    workers=(dramatiq("with_apscheduler"),),
    scheduler=python("benchmarks.apps.with_apscheduler"),
    module="apscheduler",
)
CELERY = Contender(
    name="celery",
    label="Celery beat",
    settings="an extra beat process with its schedule in memory; prefork pool; no results, gossip or heartbeats; "
    "no lock; its drift isn't counted as lateness",
    workers=(celery_worker(PROCESSES),),
    scheduler=_celery("beat"),
    module="celery",
)
BULLMQ = Contender(
    name="bullmq",
    label="BullMQ",
    settings="job schedulers; concurrency 8 in each process; completed jobs removed; no lock",
    workers=(_node("work"),) * PROCESSES,
    register=_node("register"),
)
LIMITER = Contender(
    name="limiter",
    label="ConcurrentRateLimiter",
    settings="Dramatiq's own, on the broker's Redis; a message that finds no slot is retried with the default backoff",
    workers=(dramatiq("with_limiter"),),
)
TUNED_LIMITER = replace(
    LIMITER,
    name="tuned-limiter",
    label="ConcurrentRateLimiter, tuned",
    settings="the same, but retried for ever, after 0.1 to 1 s",
)

OURS = (OURS_REDIS, OURS_POSTGRES, OURS_RABBITMQ)
PEERS = (BY_HAND, APSCHEDULER, CELERY, BULLMQ)
CONTENDERS = {contender.name: contender for contender in (*OURS, *PEERS, PLAIN, LIMITER, TUNED_LIMITER)}


def named(name: str) -> Contender:
    name, _, revision = name.partition("@")
    return CONTENDERS[name].at(revision) if revision else CONTENDERS[name]
