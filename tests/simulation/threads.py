"""What the worker uses of `threading`, on the timeline's greenlets."""

from types import SimpleNamespace


def as_threading_module(timeline):
    class Condition:
        """Greenlets switch only where they wait, so the lock is free whenever one wakes."""

        def __init__(self, lock=None):
            self._lock, self._sleepers = lock or Lock(), []

        def wait(self, timeout):
            sleeper = timeline.sleeper(timeout)
            self._sleepers.append(sleeper)
            self._lock.locked = False
            timeline.switch()
            self._lock.locked = True
            if sleeper in self._sleepers:
                self._sleepers.remove(sleeper)

        def notify(self):
            if self._sleepers:
                timeline.rouse(self._sleepers.pop(0))

    class Event(Condition):
        is_set = False

        def set(self):
            self.is_set = True
            self.notify()

        def clear(self):
            self.is_set = False

        def wait(self, timeout):
            if not self.is_set:
                super().wait(timeout)

    class Lock:
        locked = False

        def __enter__(self):
            while self.locked:
                timeline.sleep(0.01)
            self.locked = True

        def __exit__(self, *_):
            self.locked = False

    def thread(target, args, **_):
        return SimpleNamespace(start=lambda: timeline.spawn(timeline.host, lambda: target(*args)), join=lambda _: None)

    return SimpleNamespace(Condition=Condition, Event=Event, Lock=Lock, Thread=thread)
