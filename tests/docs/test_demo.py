"""`make demo`."""

import re
import signal
import subprocess
import sys
from functools import partial

from tests.fleet import ROOT, wait_until

DEMO = [sys.executable, "-u", ROOT / "examples/demo.py"]
STORY = [
    r"pass deliver_webhooks +succeeded +\d+ ms +[\d.]+ ms late",
    r"pass sync_payments +failed .*\n +GET /payments .*\n +ConnectionError: the bank answered 503",
    r"warn_deadline poll_reactions +still running(.*\n)+.*pass poll_reactions +succeeded",
    r"fan_out .*\n +64 items, 8 at a time",
]


def test_the_demo_shows_a_sweep_a_failure_and_a_slow_pass_and_stops_on_ctrl_c(tmp_path):
    output = tmp_path / "output"
    with open(output, "w") as file:
        # A shell's background job ignores SIGINT, and its children would too.
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        demo = subprocess.Popen([*DEMO, "120"], stdout=file, stderr=file, preexec_fn=hear_ctrl_c)
    try:
        wait_until(lambda: all(re.search(part, output.read_text()) for part in STORY), explain=output.read_text)
        demo.send_signal(signal.SIGINT)
        assert demo.wait(60) == 0
    finally:
        demo.kill()
    text = output.read_text()
    assert re.search(r"history:\n\n  deliver_webhooks +\d+ succeeded", text)
    assert "Traceback" not in text and "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80


def test_the_demo_ends_by_itself():
    done = subprocess.run([*DEMO, "0.01"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert "The worker has stopped" in done.stdout
