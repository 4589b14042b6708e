"""What a new process imports before its first result. `benchmarks/start_up.py` has the times."""

import subprocess
import sys

import onnx
import pytest

import graphs
from hal.model import element_types

# The operators that exporters fill transformers with, none of which needs mending here.
PLAIN = """(float[n, 4] x, int64[n, 4] mask) => (float[n, 1] y) <float[n, 4] kept> {
    turned = Transpose(w)
    product = MatMul(x, turned)
    weights = Cast <to = 1> (mask)
    kept = Mul(product, weights)
    total = ReduceSum(kept, axes)
    count = ReduceSum(weights, axes)
    y = Div(total, count) }"""
PROGRAM = """
import sys, hal
with hal.load(sys.argv[1]) as session:
    session.run({"x": [[1.0, 2, 3, float(sys.argv[2])]], "mask": [[1, 1, 0, 1]]})
    print(session.report["verify"].reason[0], *sys.modules)
"""


def imported(*arguments):
    command = [sys.executable, "-c", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_a_model_that_needs_no_edits_is_loaded_and_verified_without_onnx(tmp_path):
    onnx.save(graphs.model(PLAIN, w=graphs.random(4, 4), axes=[1]), path := tmp_path / "m.onnx")
    checked, *modules = imported(PROGRAM, path, 1)
    assert checked == "1"
    assert {"onnx", "onnx_ir", "ml_dtypes"}.isdisjoint(modules)
    for last in (2, 3, 4):
        checked, *modules = imported(PROGRAM, path, last)
    assert checked == "3"
    assert {"google.protobuf", "importlib.metadata", "pydantic.plugin._loader"}.isdisjoint(modules)


def test_exec_without_flags_starts_its_program_before_importing_anything_slow():
    program = """import os, sys, hal.cli
os.execvpe = lambda *_: print(*sys.modules)
hal.cli.main(["exec", "-q", "python", "--threads", "2"])"""
    modules = imported(program)
    assert "hal.cli.exec" in modules
    assert {"numpy", "pydantic"}.isdisjoint(modules)


@pytest.mark.parametrize("implementation", ["upb", "python"])
def test_the_protobuf_classes_are_onnxs_own(implementation, monkeypatch):
    monkeypatch.setenv("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION", implementation)
    program = (
        "from hal.model.protos import pb; import onnx; print(pb.ModelProto is onnx.ModelProto)"
    )
    assert imported(program) == ["True"]


def test_the_rules_for_element_types_hold_in_every_opset():
    seen = set()
    for schema in onnx.defs.get_all_schemas_with_history():
        name = schema.name
        if name in element_types.LIKE_INPUT and not schema.domain:
            like = schema.inputs[element_types.LIKE_INPUT[name]]
            assert schema.outputs[0].type_str == like.type_str, (name, schema.since_version)
        elif name in element_types.FIXED and not schema.domain:
            element = onnx.TensorProto.DataType.Name(element_types.FIXED[name]).lower()
            assert schema.outputs[0].types == {f"tensor({element})"}, (name, schema.since_version)
        seen.add(name)
    assert seen >= {*element_types.LIKE_INPUT, *element_types.FIXED}


def test_editing_a_model_leaves_sympy_until_onnx_ir_needs_it(tmp_path):
    text = "(float[n, 4] x) => (float[n, 1] y) { y = ReduceMax(x, axes) }"
    onnx.save(graphs.model(text, axes=[1]), path := tmp_path / "m.onnx")
    program = """import sys, hal
hal.load(sys.argv[1]).run([[1, 2, 3, 4]])
print("onnx_ir" in sys.modules, "sympy" in sys.modules)
import onnx_ir
print((onnx_ir.SymbolicDim("max(n, 2)") + 1).evaluate({"n": 5}))
import sympy.core
print(type(sympy).__name__, sympy.Max.__name__)"""
    assert imported(program, path) == ["True", "False", "6", "module", "Max"]
