import asyncio
import http.client
import json
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import graphs
import hal
from hal.runtime.local import LocalNetwork
from production.serving import expect, started

EXAMPLES = Path(__file__).parents[2] / "examples"
REQUESTS = [graphs.random(1, 8, seed=seed) for seed in range(40)]


class Gate:
    """Holds up every run until it is opened, and records the inputs of each."""

    def __init__(self):
        self.reached, self.opened, self.batches = threading.Event(), threading.Event(), []

    async def until_reached(self):
        assert await asyncio.to_thread(self.reached.wait, 60)


@pytest.fixture
def gate(monkeypatch):
    gate, run = Gate(), LocalNetwork.run

    def held_up(network, feeds, call=None):
        gate.batches.append(feeds["x"])
        gate.reached.set()
        assert gate.opened.wait(60), "the event loop was blocked"
        return run(network, feeds, call)

    monkeypatch.setattr(LocalNetwork, "run", held_up)
    return gate


def serving(main, **fields):
    with hal.load(graphs.mlp(), context=hal.Context(verify=False, **fields)) as session:
        asyncio.run(main(session))


@pytest.mark.parametrize(("streams", "max_batch"), [(1, 1), (2, 4)])
def test_a_full_queue_leaves_the_loop_free(gate, streams, max_batch):
    async def main(session):
        buffer = np.empty((1, 8), "f")

        async def handle(x):
            buffer[:] = x
            expect(await session.run_async(buffer), x)

        handlers = asyncio.gather(*map(handle, REQUESTS * 2))
        await gate.until_reached()
        gate.opened.set()
        await handlers

    serving(main, streams=streams, max_batch=max_batch)
    assert max(map(len, gate.batches)) == max_batch


def test_streams_are_opened_off_the_loop(monkeypatch):
    threads, opened = set(), LocalNetwork.__init__

    def recorded(*arguments):
        threads.add(threading.current_thread())
        opened(*arguments)

    async def main(session):
        monkeypatch.setattr(LocalNetwork, "__init__", recorded)
        expect(await session.run_async(REQUESTS[0]), REQUESTS[0])

    serving(main, streams=2)
    assert threads
    assert threading.main_thread() not in threads


def test_cancelling_and_timeouts_withdraw_a_request_that_has_not_started(gate):
    async def main(session):
        first = asyncio.create_task(session.run_async(REQUESTS[0]))
        await gate.until_reached()
        queued = [asyncio.create_task(session.run_async(x)) for x in REQUESTS[1:12]]
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await session.run_async(REQUESTS[12])
        for task in (first, *queued[:-1]):
            task.cancel()
        await asyncio.wait([first, *queued[:-1]])
        gate.opened.set()
        expect(await queued[-1], REQUESTS[11])
        expect(await session.run_async(REQUESTS[13]), REQUESTS[13])

    serving(main)
    np.testing.assert_equal(gate.batches, [REQUESTS[i] for i in (0, 11, 13)])


def test_errors_are_those_of_run():
    async def main(session):
        with pytest.raises(hal.InputError, match="axis 1 must be 8"):
            await session.run_async(graphs.random(1, 3))
        with pytest.raises(hal.InputError, match="unknown output"):
            await session.run_async(REQUESTS[0], outputs=["z"])
        session.close()
        with pytest.raises(hal.RunError, match="closed"):
            await session.run_async(REQUESTS[0])

    serving(main)


def test_the_example_service():
    images = np.load(EXAMPLES / "digits.npz")["image"]
    with hal.load(EXAMPLES / "digits.onnx") as session:
        digits = session.run(images)["logits"].argmax(axis=1).tolist()
    with started([sys.executable, EXAMPLES / "service.py", 0]) as process:
        address = process.stdout.readline().strip().removeprefix("http://")
        assert address.startswith("127.0.0.1:"), process.stderr.read()
        connection = http.client.HTTPConnection(address, timeout=60)

        def fetch(path, body=None):
            connection.request("POST" if body else "GET", path, body)
            response = connection.getresponse()
            return response.status, json.load(response)

        assert fetch("/health") == (200, {"status": "ok"})
        assert fetch("/predict", json.dumps(images.tolist())) == (200, {"digits": digits})
        assert [fetch("/predict", body)[0] for body in ("[1, 2]", "{", '"a"')] == [400] * 3
        connection.close()
