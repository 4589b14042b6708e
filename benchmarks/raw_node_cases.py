"""How a runtime, used directly, fares on ONNX's node cases as shipped.

The cases and the comparison are the conformance suite's, so the counts can be set beside those of
`hal conformance NAME --group operators`. Run it as `python benchmarks/raw_node_cases.py NAME`.
"""

import argparse
import collections
import importlib
import json
import os
import signal
from pathlib import Path

import numpy as np

from hal_conformance.comparison import Tolerance, outputs_difference, rounding_of
from hal_conformance.node_cases import node_cases

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

OUTCOMES = ("pass", "refused", "wrong")
SECONDS_PER_CASE = 60


def run_onnxruntime(runtime, model, feeds):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    return runtime.InferenceSession(model.SerializeToString(), options).run(None, feeds)


def run_openvino(runtime, model, feeds):
    core = runtime.Core()
    config = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    compiled = core.compile_model(core.read_model(model.SerializeToString()), "CPU", config)
    # It drops unused inputs, and renames one that leads straight to an output.
    by_position = len(compiled.inputs) == len(feeds)
    used = list(feeds) if by_position else [port.any_name for port in compiled.inputs]
    results = compiled([feeds[name] for name in used])
    return [np.asarray(results[port]) for port in compiled.outputs]


RUNNERS = {"onnxruntime": run_onnxruntime, "openvino": run_openvino}


def judge(runtime, case):
    model, feeds, expected = case.read(constant=False)
    tolerance = Tolerance(case.rtol, case.atol, rounding_of([*feeds.values(), *expected]))
    try:
        results = RUNNERS[runtime.__name__](runtime, model, feeds)
    except Exception:
        return "refused"
    return "wrong" if outputs_difference(dict(enumerate(results)), expected, tolerance) else "pass"


def judge_in_child(runtime, case):
    """A process for each case, so that a crash or a hang costs no other."""
    child = os.fork()
    if not child:
        try:
            signal.alarm(SECONDS_PER_CASE)
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os._exit(OUTCOMES.index(judge(runtime, case)))
        finally:
            os.abort()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if code >= 0:
        return OUTCOMES[code]
    return "hang" if code == -signal.SIGALRM else "crash"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RUNNERS)
    parser.add_argument("--save", type=Path, help="write each case's outcome to this JSON file")
    arguments = parser.parse_args()
    runtime = importlib.import_module(arguments.name)
    outcomes = {case.name: judge_in_child(runtime, case) for case in node_cases()}
    if arguments.save:
        arguments.save.write_text(json.dumps(outcomes, indent=1))
    counts = collections.Counter(outcomes.values()).most_common()
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts)
    print(f"{arguments.name} {runtime.__version__}, {len(outcomes)} cases: {summary}")


if __name__ == "__main__":
    main()
