"""Tagged and active messages."""

import queue

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import allhands
from jobs import threads


@threads(2)
def test_messages_match_by_source_and_tag(world):
    other = 1 - world.rank
    assert world.try_probe(tag=99) is None
    world.send(np.arange(3), other, 2**64 - 1)
    world.send(b"second", other, 5)
    assert world.probe(other, 5) == world.try_probe(tag=5) == (other, 5, 6)
    assert world.recv_bytes(tag=5) == (b"second", (other, 5, 6))
    out = np.full(4, -1)
    assert world.recv(out) == allhands.Status(source=other, tag=2**64 - 1, bytes=24)
    assert_array_equal(out, [0, 1, 2, -1])


@threads(1)
def test_a_synchronous_send_waits_for_its_receive(world):
    request = world.ssend(b"x", 0, wait=False)
    world.probe()
    assert not request.done()
    assert world.recv_bytes()[0] == b"x"
    request.wait()


@threads(3)
def test_long_messages_pass_around_a_ring(world):
    after, before = (world.rank + 1) % 3, (world.rank - 1) % 3
    out = np.empty(300_000)
    assert world.sendrecv(np.full(300_000, float(world.rank)), after, out, before).source == before
    assert_array_equal(out, before)


@threads(1)
def test_a_message_that_is_too_long_says_by_how_much(world):
    world.send(bytes(9), 0)
    with pytest.raises(allhands.Truncated) as caught:
        world.recv(bytearray(4))
    assert (caught.value.sent, caught.value.room) == (9, 4)
    world.barrier()


@threads(2)
def test_active_messages_wait_for_their_handler_which_may_reply(world):
    replies = queue.Queue()
    world.send_active(np.arange(100_000, dtype="u1"), 1 - world.rank, 1, b"ping", wait=False)

    def reply(source, header, payload):
        world.send_active(payload[-2:], source, 2, header + b" pong")

    with world.on_message(1, reply), world.on_message(2, lambda *message: replies.put(message)):
        assert replies.get() == (1 - world.rank, b"ping pong", bytes([99_998 % 256, 99_999 % 256]))
        world.barrier()


@threads(2)
def test_an_exception_in_a_handler_revokes_the_team(world):
    with world.on_message(1, lambda *_: 1 / 0), pytest.raises(allhands.Revoked, match="rank 1 .* ZeroDivisionError"):
        if world.rank == 0:
            world.send_active(b"", 1, 1)
        world.recv_bytes()


@threads(2)
def test_a_departure_is_reported(world):
    if world.rank == 0:
        departures = queue.Queue()
        with world.on_departure(lambda *event: departures.put(event)):
            assert departures.get() == (1, False)
