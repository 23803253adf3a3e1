import pytest


@pytest.fixture
def either_fleet(fleet, handoff):
    if not handoff:
        fleet.without_handoff()
    return fleet
