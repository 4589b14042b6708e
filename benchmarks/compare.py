"""How long `hal compare` takes to name a fault planted in each of 20 nodes of ResNet-18.

    python benchmarks/compare.py [MODEL.onnx]

Each position is one whole command, start-up included. It fails if a node is misnamed or takes over
30 s. Without a model, it uses the exported ResNet-18, or else one with seeded weights.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import onnx

from measuring import machine, print_table

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))

import planted  # noqa: E402
import resnet  # noqa: E402

LIMIT_SECONDS = 30
FAULTS = {
    "50% too large": {"amount": 0.5},
    "1% too large": {"amount": 0.01},
    "shifted by 0.2": {"fault": "shift", "amount": 0.2},
    "NaN": {"fault": "nan"},
}


def timed_search(model, site, options):
    flags = [f"--option=planted.{key}={value}" for key, value in options.items()]
    began = time.perf_counter()
    finished = subprocess.run(
        [sys.executable, "-m", "hal", "compare", model, "-b", "planted", "--json", *flags],
        env=os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{ROOT / 'tests'}", "HAL_HOME": site},
        capture_output=True,
        text=True,
    )
    if not finished.stdout:
        sys.exit(finished.stderr)
    return json.loads(finished.stdout)["divergence"] or {}, time.perf_counter() - began


def cases(proto, count):
    """Each is a node, the fault's name, the plugin's options and the cause that should be given."""
    names = list(FAULTS)
    for place, node in enumerate(resnet.positions(proto, count)):
        name = names[place % len(names)]
        yield node, name, FAULTS[name], "node"
    relu = [node for node in proto.graph.node if node.op_type == "Relu"][-2]
    maker = next(node for node in proto.graph.node if relu.input[0] in node.output)
    yield relu.name, "only when fused", {"fused_with": maker.name}, "fusion"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path)
    parser.add_argument("--positions", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as site:
        model = arguments.model or ROOT / "build" / "models" / "resnet18.onnx"
        if not (arguments.model or model.exists()):
            onnx.save(resnet.resnet18(), model := Path(site) / "seeded.onnx")
        planted.install(Path(site))
        rows, good = [], 0
        proto = onnx.load(model, load_external_data=False)
        for node, fault, options, cause in cases(proto, arguments.positions):
            found, seconds = timed_search(model, site, {"node": node, **options})
            right = (found.get("node"), found.get("cause")) == (node, cause)
            good += right and seconds <= LIMIT_SECONDS
            rows.append((node, fault, "yes" if right else f"no: {found}", f"{seconds:.1f}"))
    print(f"{model.name} on {machine()}\n")
    print_table(("Node", "Fault", "Named", "Seconds"), rows)
    print(f"{good} of {len(rows)} named within {LIMIT_SECONDS} s")
    sys.exit(good < len(rows))


if __name__ == "__main__":
    main()
