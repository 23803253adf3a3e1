import logging

import pytest

#: Faults can kill three workers under one message. The model judges whether it was tried that often.
_LOST_TOO_OFTEN = "The message %s is dead-lettered, after %d losses."


@pytest.fixture(autouse=True)
def _no_swallowed_errors(caplog):
    """The engine logs what it doesn't expect and goes on."""
    caplog.set_level(logging.CRITICAL, "dramatiq")
    caplog.set_level(logging.ERROR, "dramatiq_recurring")
    yield
    assert not [record for record in caplog.get_records("call") if record.msg != _LOST_TOO_OFTEN]
