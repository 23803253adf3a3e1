"""Next-fire times from other schedulers' tests and bug reports, where that collection lies beside the checkout."""

import json
from datetime import datetime
from pathlib import Path

import pytest

from dramatiq_recurring.schedules import calendar, cron, parse_schedule

CASES = Path(__file__).resolve().parents[3] / "shared" / "schedule_cases.jsonl"

if CASES.exists():

    @pytest.mark.parametrize(
        "case",
        [json.loads(line) for line in CASES.read_text(encoding="utf-8").splitlines() if line.strip()],
        ids=lambda case: f"{case['expr']} in {case['tz']} after {case['after']}",
    )
    def test_a_collected_case(case):
        schedule = parse_schedule(case["expr"], case["tz"])
        assert schedule == {"cron": cron, "calendar": calendar}[case["kind"]](case["expr"], case["tz"])
        moment = datetime.fromisoformat(case["after"])
        for expected in case["expect"]:
            moment = schedule.next_after(moment)
            assert moment == datetime.fromisoformat(expected)
