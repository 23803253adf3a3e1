import threading

import dramatiq
from django.db import connection
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from dramatiq_recurring import fan_out
from tests.appkit import note

# Otherwise the garbage collector could close what a thread has leaked.
opened = []


@receiver(connection_created)
def keep(connection, **_):
    opened.append(connection.connection)
    note("connected", thread=threading.current_thread().name)


def query(number):
    with connection.cursor() as cursor:
        cursor.execute("SELECT %s", [number])
        return cursor.fetchone()[0]


# Long enough that each successor crosses the broker, and so AdminMiddleware's enqueue hook.
@dramatiq.actor(recurring="after 2s")
def restock():
    note("restocked", values=[outcome.value for outcome in fan_out(query, range(6))])


@dramatiq.actor(recurring="0 10 1 1 *")
def new_year():
    pass
