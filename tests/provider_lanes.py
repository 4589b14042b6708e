"""ONNX Runtime's NPU and GPU providers without the hardware, installed apart on first use."""

import json
import shlex
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import filelock

import hal
from production.tools import from_conda_forge


@dataclass(frozen=True)
class Lane:
    provider: str
    device: str
    python: Path | None = None
    """An interpreter that has the provider, if this one hasn't."""

    def context(self, own=(), **fields):
        """`own` are the backend's options. Under `python`, the session is in a worker."""
        own = {"provider": self.provider, **dict(own)}
        own |= {"python": str(self.python)} if self.python else {}
        return hal.Context(options={"onnxruntime": own}, **{"devices": self.device} | fields)

    def load(self, model, own=(), **fields):
        return hal.load(model, "onnxruntime", self.context(own, **fields))

    def command(self, *arguments):
        command = [self.python or sys.executable, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def script(self, code):
        """Run code in a process that has the provider, with a `load` for sessions in it."""
        prelude = f"""
            import sys, numpy as np, hal
            sys.path.append({str(Path(__file__).parent)!r})
            import graphs, provider_lanes
            load = provider_lanes.Lane({self.provider!r}, {self.device!r}).load
        """
        done = self.command("-c", textwrap.dedent(prelude) + textwrap.dedent(code))
        assert done.returncode == 0, done.stderr[-3000:]
        return done

    def traced(self, connections):
        """The calls to the network of a process that uses the device. See test_network.py."""
        code = "import device_cases as c, provider_lanes as p; "
        code += f"c.error_of(p.Lane({self.provider!r}, {self.device!r}).load(c.fixed_mlp()))"
        return connections(
            f"import subprocess; subprocess.run({[str(self.python), '-c', code]}, check=True)"
        )

    def conform(self, folder, group):
        """Hold the device to a group of the suite, and give the cases that passed."""
        path = folder / "context.json"
        own = {"onnxruntime": {"provider": self.provider}}
        path.write_text(json.dumps({"devices": self.device, "options": own}))
        flags = ("--group", group, "--context", path, "--timeout", "600", "--json")
        done = self.command("-m", "hal", "conformance", "onnxruntime", *flags)
        assert done.stdout, done.stderr
        results = json.loads(done.stdout)["results"]
        failed = [x for x in results if x["outcome"] not in ("pass", "refused", "permitted")]
        assert (failed, done.returncode) == ([], 0), failed
        return {result["id"] for result in results if result["outcome"] == "pass"}


def wheel(lanes_folder, requirement, *dependencies):
    folder = lanes_folder / requirement.replace("==", "-")
    with filelock.FileLock(f"{folder}.lock"):
        if not (folder / "complete").exists():
            shutil.rmtree(folder, ignore_errors=True)
            flags = ["--quiet", "--no-deps", "--target", folder, *dependencies]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *flags, requirement], check=True
            )
            (folder / "complete").touch()
    return folder


def interpreter(path, site, **variables):
    settings = " ".join(f"{name}={shlex.quote(str(value))}" for name, value in variables.items())
    search = f"PYTHONPATH={shlex.quote(str(site))}${{PYTHONPATH:+:$PYTHONPATH}}"
    path.write_text(f'#!/bin/sh\n{settings} {search} exec {shlex.quote(sys.executable)} "$@"\n')
    path.chmod(0o755)
    return path


def qnn(lanes_folder, scratch):
    site = wheel(lanes_folder, "onnxruntime-qnn==2.9.0")
    return Lane("qnn", "npu", interpreter(scratch / "python-qnn", site))


def webgpu(lanes_folder, scratch):
    site = wheel(lanes_folder, "onnxruntime-ep-webgpu==0.5.0")
    mesa = from_conda_forge(lanes_folder, "mesa", "mesa-lavapipe", "libvulkan-loader").parent
    (driver,) = mesa.glob("share/vulkan/icd.d/lvp_icd.*.json")
    manifest = json.loads(driver.read_text())  # It has the path at which Mesa was installed.
    manifest["ICD"]["library_path"] = str(mesa / "lib" / "libvulkan_lvp.so")
    (driver := scratch / driver.name).write_text(json.dumps(manifest))
    variables = {"VK_ICD_FILENAMES": driver, "LD_LIBRARY_PATH": mesa / "lib"}
    variables["MESA_SHADER_CACHE_DISABLE"] = "true"
    return Lane("webgpu", "gpu", interpreter(scratch / "python-webgpu", site, **variables))
