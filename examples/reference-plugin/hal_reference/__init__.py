"""The host half: describes the backend, and says what the driver is to open."""

from pathlib import Path
from typing import Any

from hal.plugin import Backend, Model, Request, UnsupportedError, hookimpl

# The conformance suite shows that the evaluator gets these wrong in some of their forms.
UNTRUSTED = {"Loop", "Optional", "Scan"}
# ONNX doesn't say what maxima and integers make of NaN, and here it leaves no trace.
HIDES_NAN = """from_log_into_max_pool into_conv_relu_and_max_pool into_max_pool_of_opset_8
into_quantisation into_a_cast_to_integers into_top_k beside_padding"""


@hookimpl
def hal_describe() -> Backend:
    return Backend(
        name="reference",
        api_version=1,
        driver=Path(__file__).with_name("driver.py"),
        module="onnx",
        operators=frozenset({"Add", "Conv", "Gemm", "MatMul", "Mul", "Relu", "Softmax"}),
        known_differences={
            f"test_bernoulli{kind}{body}": "it draws other random numbers"
            for kind in ("", "_double", "_seed")
            for body in ("", "_expanded")
        }
        | {f"contract.nan_{name}": "it hides NaN" for name in HIDES_NAN.split()},
    )


@hookimpl
def hal_configure(request: Request) -> None:
    request.unsupported("threads", "NumPy chooses its own number of threads")


@hookimpl
def hal_open(model: Model) -> dict[str, Any]:
    if refused := UNTRUSTED.intersection(model.description.operators):
        raise UnsupportedError(f"reference can't be trusted with {', '.join(sorted(refused))}")
    return {"source": str(model.path) if model.path else model.read()}
