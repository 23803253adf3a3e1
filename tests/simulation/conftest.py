import logging

import pytest


@pytest.fixture(autouse=True)
def _no_swallowed_errors(caplog):
    """The engine logs what it doesn't expect and goes on."""
    caplog.set_level(logging.CRITICAL, "dramatiq")
    caplog.set_level(logging.ERROR, "dramatiq_recurring")
    yield
    assert not caplog.get_records("call")
