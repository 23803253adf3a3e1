"""What worker/adapter/ assumes of Dramatiq and its brokers. Each test names the module that would break."""

import ast
import asyncio
import copy
import inspect
import logging
import threading
import time
from queue import PriorityQueue
from types import SimpleNamespace

import dramatiq
import pytest
from dramatiq import Message, Middleware, Worker
from dramatiq.asyncio import async_to_sync
from dramatiq.broker import MessageProxy
from dramatiq.brokers.rabbitmq import RabbitmqBroker
from dramatiq.brokers.redis import RedisBroker
from dramatiq.brokers.stub import StubBroker
from dramatiq.common import dq_name, q_name
from dramatiq.middleware import AgeLimit, AsyncIO, Interrupt, Retries, SkipMessage, TimeLimit, default_middleware
from dramatiq.results import ResultMissing, Results
from dramatiq.results.backends import StubBackend
from dramatiq.threading import raise_thread_exception
from dramatiq.worker import ConsumerThread, WorkerThread
from dramatiq_postgres import PostgresBroker

from dramatiq_recurring.worker.adapter import apps, enqueueing, handoff, messages
from tests import servers
from tests.brokers import postgres_broker_url
from tests.fleet import ROOT, wait_until


def message(queue="default", **options):
    return Message(queue, "job", (), {}, options)


class Calls(Middleware):
    """Notes each call of the hooks named, with its name."""

    def __init__(self, hooks, name="", calls=None):
        self.calls = [] if calls is None else calls
        for hook in hooks.split():
            setattr(self, hook, lambda *_, hook=hook, **__: self.calls.append(name + hook))


def process(broker, body=lambda: None, proxy=None, **options):
    """Gives the message, and what a `WorkerThread` that was never started asked of its consumers and its queue."""
    dramatiq.actor(body, broker=broker, actor_name="job", **options)
    proxy, asked = proxy or MessageProxy(message()), []
    consumers = {
        name: SimpleNamespace(post_process_message=lambda _, name=name: asked.append(name))
        for name in ("default", "other")
    }
    queue = SimpleNamespace(task_done=lambda: asked.append("done"))
    WorkerThread(broker=broker, consumers=consumers, work_queue=queue, worker_timeout=0).process_message(proxy)
    return proxy, asked


def consumer_thread(broker):
    dramatiq.actor(lambda: None, broker=broker, actor_name="job", priority=7)
    return ConsumerThread(broker=broker, queue_name="default", prefetch=1, work_queue=PriorityQueue(), worker_timeout=5)


def fail(*_, **__):
    raise KeyError


@pytest.fixture
def start():
    workers = []

    def start(broker, **options):
        workers.append(Worker(broker, worker_threads=1, worker_timeout=10, **options))
        workers[-1].start()
        return workers[-1]

    yield start
    for worker in workers:
        worker.stop()


# The worker


def test_handoff_recognises_this_dramatiq():
    assert handoff.usable(Worker(StubBroker()))


def test_handoff_can_replace_the_work_queue_before_boot_and_threads_only_get_put_and_finish(start):
    used, broker, ran = set(), StubBroker(), threading.Event()

    class Spy:
        def __getattr__(self, name, inner=PriorityQueue()):  # noqa: B008
            used.add(name)
            return getattr(inner, name)

    class Replacing(Middleware):
        def before_worker_boot(self, broker, worker):
            worker.work_queue = Spy()

    broker.add_middleware(Replacing())
    dramatiq.actor(ran.set, broker=broker).send()
    start(broker)
    wait_until(lambda: "task_done" in used)
    assert ran.is_set() and used == {"get", "put", "task_done"}


def test_handoff_can_read_a_queued_messages_priority():
    thread = consumer_thread(StubBroker())
    thread.handle_message(proxy := MessageProxy(message()))
    [item] = thread.work_queue.queue
    assert messages.unpack(item) == (7, proxy)


def test_handoff_can_add_a_queue_to_a_running_worker_with_a_whitelist(start):
    worker = start(broker := StubBroker(), queues={"default"})
    broker.declare_queue("known")
    assert not worker.consumers
    worker.consumer_whitelist |= {"known", "new"}
    broker.emit_after("declare_queue", "known")
    broker.declare_queue("new")
    assert set(worker.consumers) == {"known", "new", "new.DQ"}


def test_intake_can_change_a_consumer_thread_on_that_thread_before_it_connects(start):
    broker, seen, asked = StubBroker(), [], []
    broker.consume = lambda **given: asked.append(given["prefetch"]) or StubBroker.consume(broker, **given)

    class Adopting(Middleware):
        def after_consumer_thread_boot(self, broker, thread):
            if thread.queue_name == "default.DQ":
                return thread.stop()
            seen.append((threading.current_thread() is thread, thread.consumer))
            thread.prefetch, thread.handle_message = 77, lambda _: seen.append("message")
            thread.handle_delayed_messages, thread.close = lambda: seen.append("step"), lambda: seen.append("close")

    broker.add_middleware(Adopting())
    dramatiq.actor(lambda: None, broker=broker, actor_name="job").send()
    worker = start(broker)
    wait_until(lambda: len(seen) >= 4 and not worker.consumers["default.DQ"].is_alive())
    worker.stop()
    assert seen[:4] == [(True, None), "message", "step", "step"] and seen[-1] == "close"
    assert asked == [77]


def test_a_consumer_thread_has_replaced_its_delay_queue_when_it_closes_over_a_lost_connection(start, monkeypatch):
    monkeypatch.setattr(dramatiq.worker, "CONSUMER_RESTART_DELAY_SECS", 0.01)
    broker, closes = StubBroker(), []

    def refuse(**_):
        raise dramatiq.ConnectionClosed("down")

    class Adopting(Middleware):
        def after_consumer_thread_boot(self, broker, thread):
            first = thread.delay_queue
            thread.close = lambda: closes.append(thread.delay_queue is first)

    broker.consume = refuse
    broker.add_middleware(Adopting())
    broker.declare_queue("default")
    start(broker)
    assert wait_until(lambda: closes)[0] is False


def test_processing_can_run_a_message_on_a_thread_that_was_never_started():
    calls = Calls("before_process_message after_process_message")
    assert process(StubBroker([calls]), lambda: calls.calls.append("body"))[1] == ["default", "done"]
    assert calls.calls == ["before_process_message", "body", "after_process_message"]


def test_apps_finds_a_broker_by_name_or_the_global_one_and_makes_none(monkeypatch):
    monkeypatch.setattr(dramatiq.broker, "global_broker", None)
    assert apps.global_broker() is None
    dramatiq.set_broker(broker := StubBroker())
    assert (
        apps.global_broker()
        is apps.import_broker("json")
        is apps.import_broker("dramatiq.broker:global_broker")
        is broker
    )


# Hooks and stock middleware


def test_hooks_run_in_order_and_then_in_reverse_and_their_errors_are_swallowed():
    calls, hooks, broken = [], "before_process_message after_process_message", Middleware()
    broken.before_process_message = broken.after_process_message = fail
    process(StubBroker([Calls(hooks, "1", calls), broken, Calls(hooks, "2", calls)]), lambda: calls.append("body"))
    assert [call[:2] for call in calls] == ["1b", "2b", "bo", "2a", "1a"]


def test_hooks_behind_a_skip_hear_only_that_it_was_skipped_and_the_warning_is_known(caplog):
    class Skipping(Middleware):
        def before_process_message(self, broker, message):
            raise SkipMessage

    calls = Calls("before_process_message after_process_message after_skip_message")
    proxy, _ = process(StubBroker([Skipping(), calls]))
    assert calls.calls == ["after_skip_message"]
    assert [(r.name, r.msg, r.args) for r in caplog.records] == [
        ("dramatiq.worker.WorkerThread", "Message %s was skipped.", (proxy,))
    ]


def test_hooks_can_tell_that_age_limit_skipped_a_message():
    errors, listener = [], Middleware()
    listener.after_skip_message = lambda _, message: errors.append(str(message._exception))
    process(StubBroker([AgeLimit(max_age=1), listener]), proxy=MessageProxy(message().copy(message_timestamp=1)))
    assert ["age limit" in error for error in errors] == [True]


def test_hooks_can_restart_a_time_limit_from_the_messages_option():
    broker = StubBroker([limits := TimeLimit()])
    proxy, _ = process(broker)
    proxy.options["time_limit"] = float("inf")
    limits.before_process_message(broker, proxy)
    assert limits.manager.deadlines[threading.get_ident()] == float("inf")


def test_hooks_can_keep_a_skip_out_of_the_results():
    def skip():
        raise SkipMessage

    broker = StubBroker([Results(backend=(results := StubBackend()), store_results=True)])
    assert results.get_result(process(broker, skip)[0]) is None
    proxy, _ = process(StubBroker(broker.middleware), skip, MessageProxy(message(store_results=False)))
    with pytest.raises(ResultMissing):
        results.get_result(proxy)


def test_enqueueing_finds_no_hook_in_the_stock_middleware():
    stock = [kind() for kind in (*default_middleware, AsyncIO, dramatiq.middleware.CurrentMessage)]
    assert not enqueueing.hooked(StubBroker([*stock, Results(backend=StubBackend())]))


def test_retries_asks_only_the_broker_that_it_is_given_and_logs_its_promise(caplog):
    caplog.set_level(logging.INFO)
    broker, delays, retries = StubBroker([]), [], Retries()
    proxy, _ = process(broker, proxy=MessageProxy(message(retries=1)))
    stand_in = SimpleNamespace(get_actor=broker.get_actor, enqueue=lambda _, delay: delays.append(delay))
    retries.after_process_message(stand_in, proxy, exception=dramatiq.Retry(delay=5))
    assert (delays, proxy.failed, proxy.options["retries"]) == ([5], False, 2)
    assert set(proxy.options) == {"retries", "traceback", "requeue_timestamp"}
    assert [(r.name, r.msg[:8]) for r in caplog.records] == [(retries.logger.name, "Retrying")]


def test_retries_fails_a_message_that_it_gives_up_and_sends_its_counts():
    broker = StubBroker([Retries()])
    dramatiq.actor(lambda *_: None, broker=broker, actor_name="told")
    proxy, _ = process(broker, fail, MessageProxy(message(retries=3, max_retries=3)), on_retry_exhausted="told")
    fields, counts = Message.decode(broker.queues["default"].get_nowait()).args
    assert (proxy.failed, fields["options"]["retries"], counts) == (True, 4, {"retries": 3, "max_retries": 3})


def test_body_can_replace_an_actors_function_and_recognise_a_coroutine():
    async def coroutine():
        pass

    actor = dramatiq.actor(coroutine, broker=StubBroker())
    assert (actor.fn.__code__, actor.fn.__wrapped__) == (async_to_sync(asyncio.sleep).__code__, coroutine)
    actor.fn = lambda: "replaced"
    assert actor() == "replaced"


def test_body_finds_the_interrupt_behind_dramatiqs_error_when_a_coroutine_outlives_it():
    broker, middleware, thread, over = StubBroker(), AsyncIO(), threading.get_ident(), threading.Event()

    async def stubborn():
        try:
            await asyncio.sleep(0.1)
            raise_thread_exception(thread, Interrupt)
            await asyncio.sleep(30)
        finally:
            await asyncio.to_thread(over.wait, 30)

    middleware.before_worker_boot(broker, None)
    try:
        with pytest.raises((RuntimeError, Interrupt)) as caught:
            async_to_sync(stubborn)()
    finally:
        over.set()
        time.sleep(0.05)
        middleware.after_worker_shutdown(broker, None)
    assert isinstance(caught.value.__cause__ or caught.value, Interrupt)


# Brokers


@pytest.fixture(scope="module")
def rabbitmq_server():
    with servers.RabbitMQ() as server:
        yield server


@pytest.fixture
def broker(request, namespace):
    """With no middleware, and a queue named as the namespace."""
    kind = request.param
    server = kind != "stub" and request.getfixturevalue(f"{kind}_server")
    broker = {
        "stub": lambda: StubBroker([]),
        "redis": lambda: RedisBroker(url=server.url, namespace=namespace, middleware=[]),
        "rabbitmq": lambda: RabbitmqBroker(url=server.url, middleware=[], confirm_delivery=True),
        "postgres": lambda: PostgresBroker(url=postgres_broker_url(server, namespace), middleware=[], listen=False),
    }[kind]()
    broker.declare_queue(namespace, **({"ensure": True} if kind == "rabbitmq" else {}))
    yield broker
    broker.close()


@pytest.fixture
def consume(broker, namespace):
    consumers = []

    def consume(queue=namespace, prefetch=10):
        consumers.append(broker.consume(queue, prefetch=prefetch, timeout=20))
        return consumers[-1]

    yield consume
    for consumer in consumers:
        consumer.close()


def on(*kinds):
    return pytest.mark.parametrize("broker", kinds or ("stub", "redis", "rabbitmq", "postgres"), indirect=True)


def take(consumer):
    return wait_until(lambda: next(consumer), 20)


@on()
def test_a_broker_has_one_enqueue_which_a_copy_with_no_middleware_can_use(broker, namespace, consume):
    assert enqueueing.stock_class(broker) is type(broker) and not enqueueing.overridden(broker)
    broker.add_middleware(calls := Calls("before_enqueue after_enqueue"))
    quiet = copy.copy(broker)
    quiet.middleware = []
    assert quiet.enqueue(message(namespace)).message_id == take(consume()).message_id and not calls.calls
    broker.enqueue(message(namespace), delay=1)
    delayed = take(consume(dq_name(namespace)))
    assert calls.calls == ["before_enqueue", "after_enqueue"]
    assert "eta" in delayed.options and q_name(delayed.queue_name) == namespace != delayed.queue_name


@on("redis", "postgres")
def test_a_consumer_shows_what_it_has_fetched_and_can_requeue_it(broker, namespace, consume):
    sent = {broker.enqueue(message(namespace)).message_id for _ in range(3)}
    first = take(consumer := consume(prefetch=3))
    second = take(consumer)
    [third] = consumer.buffer if hasattr(consumer, "buffer") else map(Message.decode, consumer.message_cache)
    consumer.requeue([first, second, MessageProxy(third)])
    other = consume()
    assert {take(other).message_id for _ in range(3)} == sent


@on("rabbitmq")
def test_rabbitmq_requeues_as_a_consumer_closes_and_not_when_asked(broker, namespace, consume):
    sent = broker.enqueue(message(namespace))
    consumer = broker.consume(namespace, timeout=20)
    consumer.requeue([take(consumer)])
    assert next(consumer) is None
    consumer.close()
    assert take(consume()).message_id == sent.message_id


@on("rabbitmq")
def test_rabbitmq_keeps_its_connections_in_state_and_opens_another_once_one_is_deleted(broker):
    quiet = copy.copy(broker)
    quiet.state = threading.local()
    first = quiet.channel
    assert first.connection is not broker.connection and first._delivery_confirmation
    del quiet.connection
    assert quiet.channel is not first and first.is_closed and broker.connection.is_open


@on("postgres")
def test_postgres_keeps_a_message_that_is_moved_under_its_id_and_then_acknowledged(broker, namespace, consume):
    sent = broker.enqueue(message(namespace))
    received = take(consumer := consume())
    broker.enqueue(sent.copy(queue_name="resting"))
    consumer.ack(received)
    assert take(consume("resting")).message_id == sent.message_id


@on("stub")
def test_the_stub_keeps_bytes_in_queues_and_dead_letters_where_its_consumer_is_told(broker, namespace, consume):
    broker.queues[namespace].put(message(namespace).encode())
    consumer = consume()
    consumer.dead_letters = broker.dead_letters_by_queue["other"]
    consumer.nack(received := take(consumer))
    assert broker.dead_letters_by_queue["other"] == [received] and not broker.dead_letters_by_queue[namespace]


# The rest of the package


def test_nothing_outside_the_adapter_uses_dramatiqs_internals():
    modules = {"dramatiq.worker", "dramatiq.common", "dramatiq.threading", "dramatiq.asyncio", "dramatiq.cli"}
    names = {
        "_message",
        "_exception",
        "_tag",
        "work_queue",
        "consumer_whitelist",
        "message_cache",
        "known_tags",
        "misses",
    }
    names |= {"post_process_message", "handle_message", "dead_letters_by_queue", "emit_before", "emit_after"}
    adapter, found = ROOT / inspect.getmodule(handoff).__package__.replace(".", "/"), []
    for path in (ROOT / "dramatiq_recurring").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.parent != adapter else ():
            used = {getattr(node, "module", None), getattr(node, "name", None)} & modules
            found += [(path.name, name) for name in used | {getattr(node, "attr", None)} & names]
    assert not found
