"""The relay alone, with no socket, under seeded sequences of messages from both sides."""

import collections
import itertools
import random

import pytest

import framing
from broker import settings
from broker.identity import Identity
from broker.runs import request
from broker.runs.actions import SendToClient
from broker.runs.relay import Relay
from tests.broker.relay_scenario import play
from toolcell._shared.protocol import Code

SCENARIOS = 1000
# If a batch never reaches one of these, its scenarios are too tame to prove anything about it.
MUST_HAPPEN = {
    "finished",
    "VIOLATION",
    "TOOL_LIMIT",
    "call_tool answered",
    "call_tool failed",
    "call refused: unlisted",
    "call refused: failed",
    "read answered",
    "read failed",
    "deliver answered",
    "binary to the client",
    "base64 to the client",
    "binary to the executor",
    "base64 to the executor",
    "chunk in place of a result",
    "interrupted at the limit on calls",
    "request failed by an interrupt",
    "request after an interrupt",
    "reply after an interrupt",
    "finished after an interrupt",
    "client's read refused",
    "reply dropped",
    "recorded",
    "paused",
    "held call asked for again",
    "delivery too large",
}


@pytest.mark.parametrize("batch", range(4))
def test_relay_keeps_its_rules_whatever_either_side_sends(batch):
    seen = collections.Counter()
    for seed in range(batch * SCENARIOS, (batch + 1) * SCENARIOS):
        try:
            seen += play(random.Random(seed).randbytes(1000)).seen
        except Exception as error:
            error.add_note(f"The scenario's seed is {seed}.")
            raise
    assert seen.keys() >= MUST_HAPPEN


def test_arguments_are_passed_on_or_end_the_run_however_deeply_they_nest():
    """Near the recursion limit, what could be decoded may still be too deep to encode."""
    config = settings.parse([])
    checked = request.check(b'{"code": ""}', Identity(config.limits, "standard"), config.sizes)
    outcomes = set()
    for depth in (*range(1, 2000), 400_000):
        relay = Relay(checked, config.sizes, itertools.count(), lambda: 0)
        args = b'{"a":%b}' % (b"[" * depth + b"]" * depth)
        call = b'{"id":1,"method":"call_tool","params":{"tool":"t","args":%b}}' % args
        relay.feed(framing.encode(call, config.sizes.message_bytes))
        (action,) = relay.next_message(0)
        outcomes.add("sent" if isinstance(action, SendToClient) else action.verdict.code)
    assert outcomes == {"sent", Code.VIOLATION}
