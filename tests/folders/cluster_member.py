"""A Dask scheduler, a worker or the `hal` command, which may use no address but 127.0.0.1.

Arguments: a log file, the role, and the role's own. Dask aims a socket at a public host to learn
its own address unless it is told one, so every host here is explicit.
"""

import asyncio
import json
import os
import sys

log, role, *arguments = sys.argv[1:]
log_descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
LOOPBACK = {"host": "127.0.0.1", "port": 0, "dashboard": False, "dashboard_address": "127.0.0.1:0"}


def note(event, value):
    os.write(log_descriptor, json.dumps([event, str(value)]).encode() + b"\n")


def audit(event, details):
    if event in ("socket.connect", "socket.bind", "socket.sendto"):
        host = details[1][0] if isinstance(details[1], tuple) else "127.0.0.1"
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = details[0]
    else:
        if event == "open" and str(details[0]).endswith((".onnx", ".npz", "weights", "tuned.json")):
            note("opened", os.path.abspath(details[0]))
        return
    note("host", host)
    if host != "127.0.0.1":
        raise RuntimeError(f"{event} with {host}")


async def serve(server):
    async with server() as started:
        note("address", started.address)
        # The test's end of the pipe closes when it ends, however it ends.
        await asyncio.to_thread(sys.stdin.read)
        os._exit(0)


def worker():
    from hal.system import cpu
    from hal.tools.folders import dask_worker

    scheduler, folder, *quirks = arguments
    features, load = cpu.features(), dask_worker.load
    cpu.features = lambda: [*features, *quirks]

    def noted_load(model, *rest):
        note("loaded", model)
        if "dies loading" in quirks:
            os._exit(1)
        return load(model, *rest)

    dask_worker.load = noted_load
    return distributed.Worker(
        scheduler, nthreads=1, memory_limit=0, local_directory=folder, **LOOPBACK
    )


sys.addaudithook(audit)
if role == "hal":
    from hal.cli import main

    main(arguments)
else:
    import distributed

    asyncio.run(serve(worker if role == "worker" else lambda: distributed.Scheduler(**LOOPBACK)))
