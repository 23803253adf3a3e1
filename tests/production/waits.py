"""Waits that several of these tests share."""

from contextlib import suppress

from dramatiq_recurring import BackendError


def first_outcome(fleet, name):
    def recorded():
        with suppress(BackendError):
            return fleet.outcomes(name)

    return fleet.wait_until(recorded)[0]


def wait_for_ticks(fleet, seconds):
    """Until passes have been claimed for this long, so that any other that could start would have."""
    fleet.wait_for("tick", len(fleet.events("tick")) + seconds)
