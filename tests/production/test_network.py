"""Loading, running and tuning open no network connection, by hal's own defaults."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from production import tools

ROOT = Path(__file__).parent.parent.parent

# Everything traced starts with this, before any runtime is imported.
ONLY_LOOPBACK = """
    import fcntl, socket, struct

    GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 1
    with socket.socket() as control:
        fcntl.ioctl(control, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
        for _, name in socket.if_nameindex():
            flags = fcntl.ioctl(control, GET_FLAGS, struct.pack("16s24x", name.encode()))
            if bool(struct.unpack_from("16xH", flags)[0] & UP) != (name == "lo"):
                raise SystemExit(f"{name} is up, so this isn't a namespace of the test's own")
"""


@pytest.fixture(scope="module")
def strace(lanes_folder):
    found = shutil.which("strace")
    return found or tools.from_conda_forge(lanes_folder, "strace", "strace") / "strace"


@pytest.fixture
def connections(strace, tmp_path):
    """Runs a script, and lists each call of its processes that names an internet address."""

    def traced(script, *arguments):
        log, home = tmp_path / "calls.log", tmp_path / "home"
        home.mkdir()
        namespace = ["unshare", "--net", *["--map-root-user"] * bool(os.getuid())]
        # Emptied inside the namespace only. Runtimes keep quiet for their own variables, or `CI`.
        variables = {"HOME": home, "PYTHONPATH": ROOT / "tests"}
        variables |= {name: os.environ[name] for name in ("PATH", "HAL_HOME")}
        bare = ["env", "-i", *(f"{name}={value}" for name, value in variables.items())]
        calls = "trace=connect,sendto,sendmsg,sendmmsg"
        tracing = [strace, "--follow-forks", "--seccomp-bpf", "-qq", "-e", calls, "-o", log]
        code = textwrap.dedent(ONLY_LOOPBACK) + textwrap.dedent(script)
        command = [*namespace, *bare, *tracing, sys.executable, "-c", code, *arguments]
        subprocess.run(command, cwd=tmp_path, check=True)
        assert not list(home.iterdir()), "telemetry keeps an identifier, or what it couldn't send"
        return re.findall(r".*sa_family=AF_INET.*", log.read_text(errors="replace"))

    return traced


def test_a_connection_by_a_thread_of_a_child_process_is_seen(connections):
    (seen,) = connections('''
        import subprocess, sys

        with socket.create_server(("127.0.0.1", 4242)) as server:
            child = f"""if True:
                import socket, threading
                address = {server.getsockname()}
                threading.Thread(target=socket.socket().connect, args=[address]).start()"""
            subprocess.run([sys.executable, "-c", child], check=True)
            server.accept()
    ''')
    assert 'htons(4242), sin_addr=inet_addr("127.0.0.1")' in seen


WORK = """
    import sys, time, warnings
    import numpy as np
    import hal

    warnings.simplefilter("ignore", hal.BackendWarning)
    examples, linger = sys.argv[1], float(sys.argv[2])
    model, samples = f"{examples}/digits.onnx", dict(np.load(f"{examples}/digits.npz"))
    sessions = []
    for backend in ("onnxruntime", "openvino", "armnn", "mindspore-lite"):
        for isolate in (False, True) if backend in ("onnxruntime", "openvino") else (True,):
            sessions.append(hal.load(model, backend, hal.Context(isolate=isolate, cache=False)))
            sessions[-1].run(samples)

    from production import flatbuffer

    for backend in ("litert", "armnn", "mindspore-lite"):
        hal.load(flatbuffer.dense(), backend).run(flatbuffer.X)
    context = hal.Context(tuning_level="rapid", threads=1)
    search = {"context": context, "min_cosine": 0.9, "time_limit": 400}
    tuning = hal.tune(model, f"{examples}/digits.npz", "t.json", **search)
    tried = " ".join(str(attempt) for attempt in tuning.attempts)
    assert all(word in tried for word in ("int8", "openvino", "mindspore-lite")), tried
    hal.load(model, context=hal.Context(tuned_file="t.json")).run(samples)
    time.sleep(linger)  # Telemetry is sent on a timer, and at exit.
"""


def test_no_backend_opens_a_connection(connections, sized):
    assert connections(WORK, ROOT / "examples", str(sized(0, 90))) == []
