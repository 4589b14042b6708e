"""How quickly a health endpoint answers while 16 clients keep the model beside it busy.

The same server runs MiniLM on a raw session in a thread pool, and through `run_async`.
It takes about half a minute.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from tornado import httpclient, httpserver, netutil, web

import hal
import workloads
from measuring import interleaved, machine, print_table

CLIENTS = 16
RAW = "ONNX Runtime in a thread pool"
CONTEXTS = {"run_async": hal.Context(), "run_async, max_batch=8": hal.Context(max_batch=8)}
TEXT = "Please keep this receipt, as you will need it to collect your luggage. " * 4


def predictor(name):
    feeds = workloads.encode(workloads.tokenizer(workloads.MINILM, 64), [TEXT])
    if name != RAW:
        session = hal.load(workloads.minilm_path(), context=CONTEXTS[name])
        return lambda: session.run_async(feeds)
    import onnxruntime

    raw, pool = onnxruntime.InferenceSession(workloads.minilm_path()), ThreadPoolExecutor()
    return lambda: asyncio.get_running_loop().run_in_executor(pool, raw.run, None, feeds)


def serve(name, ports):
    predict = predictor(name)

    class Handler(web.RequestHandler):
        async def get(self, path):
            if path == "predict":
                await predict()

    async def listen():
        sockets = netutil.bind_sockets(0, "127.0.0.1")
        httpserver.HTTPServer(web.Application([("/(.*)", Handler)])).add_sockets(sockets)
        ports.put(sockets[0].getsockname()[1])
        await asyncio.Event().wait()

    asyncio.run(listen())


async def load_test(port, seconds):
    """The health endpoint's times, and the predictions in each second."""
    http = httpclient.AsyncHTTPClient(force_instance=True, max_clients=CLIENTS + 1)
    began = time.perf_counter()

    async def client(path, pause=0):
        times = []
        while (sent := time.perf_counter()) < began + seconds:
            await http.fetch(f"http://127.0.0.1:{port}/{path}")
            times.append(time.perf_counter() - sent)
            await asyncio.sleep(pause)
        return times

    clients = [client("predict") for _ in range(CLIENTS)]
    health, *predictions = await asyncio.gather(client("health", 0.01), *clients)
    http.close()
    return health, sum(map(len, predictions)) / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    spawning, contenders = multiprocessing.get_context("spawn"), {}
    for name in (RAW, *CONTEXTS):
        ports = spawning.Queue()
        spawning.Process(target=serve, args=(name, ports), daemon=True).start()
        port = ports.get(timeout=300)
        contenders[name] = lambda port=port: asyncio.run(load_test(port, 1.5))
    rows = []
    for name, results in interleaved(contenders, rounds).items():
        health = np.concatenate([times for times, _ in results]) * 1000
        rate = statistics.median(rate for _, rate in results)
        rows.append((name, *(f"{x:.1f}" for x in (*np.percentile(health, [50, 99]), rate))))
    print(machine(), end="\n\n")
    print_table(("Server", "Health, median ms", "99th percentile", "Predictions a second"), rows)


if __name__ == "__main__":
    main()
