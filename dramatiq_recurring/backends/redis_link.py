"""Sends a command to the Redis that holds a namespace, which may be one node of a cluster."""

import copy
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from opentelemetry import context

from ..errors import BackendError, DeclarationError
from .base import TIMEOUT, Beacon, Disconnected, missing_extra
from .shield import UNTRACED, shielded
from .sockets import NOT_PRIMARY, Seldom, SocketBeacon, check_url

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.cluster import ClusterNode
    from redis.exceptions import NoScriptError, RedisClusterException
    from redis.retry import Retry
    from redis.sentinel import SentinelConnectionPool
except ImportError as error:
    raise missing_extra("redis") from error

# redis-py adds settings that start with these to a pool for its own use, so they mustn't be copied to another.
_POOL_STATE = ("connection_pool", "maint_notifications_pool_handler", "oss_cluster_", "orig_", "himport_registry")
_URL_FORM = "redis://[USER:PASSWORD@]HOST[:PORT][/DB], or rediss:// for TLS"


class Refusal(BackendError):
    """The server answered with an error."""


class Link:
    def __init__(self, source: str | redis.Redis | redis.RedisCluster | redis.ConnectionPool) -> None:
        self._remap = None
        if isinstance(source, str):
            check_url("Redis", source, _is_well_formed, _URL_FORM)
            source = redis.ConnectionPool.from_url(source)
        elif isinstance(source, redis.RedisCluster):
            self._remap = source.nodes_manager.address_remap
            source = source.get_redis_connection(source.get_default_node())
        pool = getattr(source, "connection_pool", source)
        if not isinstance(pool, redis.ConnectionPool):
            raise DeclarationError(
                f"RedisBackend takes a URL, or a blocking client or its pool, not a {type(source).__name__}."
            )
        self._client = redis.Redis(connection_pool=_with_our_timeouts(pool))
        self._cluster: Any = None
        #: What a namespace's keys start with, once the server has shown whether they must share a slot.
        self._prefixes: dict[str, str] = {}
        #: After a failover the same address may lead to the new primary, but only for new connections.
        self.seek_primary = Seldom(self.close)

    def has_address_of(self, client: object) -> bool:
        pool = getattr(client, "connection_pool", None)
        return isinstance(pool, redis.ConnectionPool) and _address(pool) == _address(self._client.connection_pool)

    def prefix(self, namespace: str) -> str:
        return self._prefixes.get(namespace) or self._prefixes.setdefault(namespace, self._locate(namespace))

    @shielded
    def command(self, prefix: str, *args: object, script: str = "") -> Any:
        """`script` is the source of the script that `args` runs by its digest."""
        with self._errors():
            try:
                return self._execute(prefix, args)
            except NoScriptError:
                return self._execute(prefix, ("EVAL", script, *args[2:]))

    @shielded
    def subscribe(self, prefix: str, *channels: str) -> Beacon:
        """Subscribe on the node that runs the namespace's scripts, since each node counts only its own subscribers."""
        with self._errors(), ExitStack() as unless_kept:
            cluster = self._cluster
            node = cluster.get_redis_connection(cluster.get_node_from_key(prefix)) if cluster else self._client
            subscriber: Any = unless_kept.enter_context(node.pubsub())
            seen_from = ""
            with suppress(redis.ResponseError):
                subscriber.execute_command("CLIENT", "INFO")
                about = subscriber.connection.read_response()
                seen_from = bytes(about).partition(b" addr=")[2].partition(b" ")[0].rpartition(b":")[2].decode()
            subscriber.subscribe(*channels)
            if not all(subscriber.get_message(timeout=TIMEOUT) for _ in channels):
                raise redis.TimeoutError(f"no answer within {TIMEOUT:g} s")

            def pings() -> list[bytes] | None:
                with suppress(redis.RedisError, OSError):
                    return [message["data"] for message in iter(subscriber.get_message, None)]
                return None

            return SocketBeacon(subscriber.connection._sock.fileno(), seen_from, pings, unless_kept.pop_all().close)

    def close(self) -> None:
        nodes = [node.redis_connection for node in self._cluster.get_nodes()] if self._cluster else []
        for client in filter(None, [self._client, *nodes]):
            client.connection_pool.disconnect(inuse_connections=False)

    def _execute(self, prefix: str, args: tuple[object, ...]) -> Any:
        if (cluster := self._cluster) is not None:
            # Given a node, the client still follows redirections, but never sends again what may have been carried out.
            return cluster.execute_command(*args, target_nodes=cluster.get_node_from_key(prefix))
        # The client's own `execute_command` adds retries and metrics, which cost a third of a call.
        pool = self._client.connection_pool
        connection = pool.get_connection()
        try:
            connection.send_command(*args)
            return self._client.parse_response(connection, args[0])
        finally:
            pool.release(connection)

    @shielded
    def _locate(self, namespace: str) -> str:
        """Keys get a hash tag only if the server demands one, so whatever was stored without one still opens."""
        prefix = f"{namespace}:recurring:"
        with self._errors():
            try:
                self._client.eval("return 0", 3, *(prefix + name for name in ("records", "index", "names")))
            except redis.ResponseError as error:
                if "same slot" in str(error):
                    prefix = f"{{{namespace}}}:recurring:"
                elif "{" not in prefix:
                    raise
            # A service that spreads keys behind one address has slots, but doesn't list them.
            with suppress(redis.ResponseError):
                if "{" in prefix and self._client.execute_command("CLUSTER", "SLOTS"):
                    self._join([])
        return prefix

    def _join(self, nodes: list[ClusterNode]) -> None:
        pool = self._client.connection_pool
        settings = _our_settings(pool)
        host, port, _ = settings.pop("host"), settings.pop("port", 6379), settings.pop("db", 0)
        # Only with a URL does every redis-py take the class of the connections, which carries their TLS settings.
        url = f"redis://[{host}]:{port}" if ":" in host else f"redis://{host}:{port}"
        self._cluster = redis.RedisCluster(
            url=url, startup_nodes=nodes, require_full_coverage=False, address_remap=self._remap, **settings
        )

    @contextmanager
    def _errors(self) -> Iterator[None]:
        untraced = context.attach(UNTRACED)
        try:
            yield
        except redis.ResponseError as error:
            # Redis 6 puts the error of a command in a script inside one of its own.
            if isinstance(error, redis.ReadOnlyError) or "-READONLY " in str(error):
                self.seek_primary()
                raise BackendError(f"Redis: {error} {NOT_PRIMARY}") from error
            if self._cluster is None and re.match(r"(MOVED )?\d+ \S+:\d+$", str(error)):
                self._prefixes.clear()
                raise BackendError("Redis: this is a cluster, so the role needs CLUSTER SLOTS and COMMAND") from error
            raise Refusal(f"Redis: {error}") from error
        except (redis.RedisError, RedisClusterException, OSError) as error:
            self.close()
            if self._cluster is not None and isinstance(error, RedisClusterException):
                # The client forgets the URL's address, which may by now lead to nodes that it has never met.
                with suppress(redis.RedisError, RedisClusterException, OSError):
                    self._join([ClusterNode(node.host, node.port) for node in self._cluster.get_nodes()])
            raise Disconnected(f"Redis: {error}") from error
        finally:
            context.detach(untraced)


def _is_well_formed(url: str) -> bool:
    with suppress(ValueError, TypeError, redis.RedisError):
        parts, pool = urlsplit(url), redis.ConnectionPool.from_url(url)
        # Making a connection object opens no socket, and finds an unknown option now rather than at every call.
        pool.connection_class(**pool.connection_kwargs)
        # Punctuation in a password ends the address early, which leaves the @ behind it.
        return parts.scheme == "unix" or url.count("@") == parts.netloc.count("@")
    return False


def _address(pool: redis.ConnectionPool) -> object:
    settings = pool.connection_kwargs
    return getattr(pool, "service_name", None), settings.get("host"), settings.get("port", 6379), settings.get("path")


def _our_settings(pool: redis.ConnectionPool) -> dict[str, Any]:
    settings = {name: value for name, value in pool.connection_kwargs.items() if not name.startswith(_POOL_STATE)}
    settings |= {
        "connection_class": pool.connection_class,
        "max_connections": 2**16,
        "socket_timeout": TIMEOUT,
        "socket_connect_timeout": TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
        "decode_responses": False,
    }
    if hasattr(pool, "maint_notifications_enabled") and not pool.maint_notifications_enabled():
        # A pool forgets a configuration that turns maintenance notifications off, and its copy would have them on.
        settings["maint_notifications_config"] = redis.maint_notifications.MaintNotificationsConfig(enabled=False)
    return settings


def _with_our_timeouts(pool: redis.ConnectionPool) -> redis.ConnectionPool:
    if isinstance(pool, SentinelConnectionPool):
        # Every new connection first asks the sentinels, so they need timeouts too.
        manager = copy.copy(pool.sentinel_manager)
        manager.sentinels = [
            redis.Redis(connection_pool=_with_our_timeouts(sentinel.connection_pool)) for sentinel in manager.sentinels
        ]
        return SentinelConnectionPool(pool.service_name, manager, **_our_settings(pool))
    return redis.ConnectionPool(**_our_settings(pool))
