"""The host halves of the faulty backends. Each entry point names an attribute of this module."""

from pathlib import Path
from typing import Annotated, Literal

import onnx

from hal.plugin import Backend, BackendOptions, Guard, Lossy, Settings, hookimpl

INELIGIBLE = [
    *("test_gemm_alpha", "test_cast_FLOAT_to_DOUBLE", "test_bernouli", "test_bernoulli:constant"),
    *("contract.nan_through_relu", "graphs.lenet"),
]
ELIGIBLE = ["test_bernoulli", "test_cast_FLOAT_to_INT4", "contract.nan_into_top_k"]


def _in_a_known_opset(content):
    """Node cases are stamped with onnx's newest, which ONNX Runtime may not have yet."""
    model = onnx.ModelProto.FromString(content)
    for opset in model.opset_import:
        opset.version = min(opset.version, 23)
    return model.SerializeToString()


class Fake:
    def __init__(self, name, fault, claims=(), **traits):
        self.name, self.fault, self.claims, self.traits = name, fault, claims, traits

    @hookimpl
    def hal_describe(self):
        driver = Path(__file__).with_name("faulty_driver.py")
        fields = {"api_version": 1, "driver": driver, "module": "onnxruntime"} | self.traits
        return Backend(name=self.name, **fields)

    @hookimpl
    def hal_configure(self, request):
        for name in ("threads", *self.claims):
            request.applied(name)
        return Settings(open={"threads": request.threads})

    @hookimpl
    def hal_open(self, model, settings):
        return {"fault": self.fault, "model": _in_a_known_opset(model.read()), **settings}


class Converting(Fake):
    """It lacks Softsign, so hal rewrites that."""

    @hookimpl
    def hal_check_node(self, node):
        return "no Softsign" if node.op_type == "Softsign" else None

    @hookimpl
    def hal_prepare(self, job):
        from hal.plugin.graph import add_guards, save_model

        if self.name == "convertingwithaguard":
            job.guard(Guard("x", 0, 1e9, "it takes no negative number such as {value}"))
        if self.name.startswith("convertingguarded"):
            job.guard(*add_guards(job.graph().graph, {"Relu", "Softmax", "MaxPool"}))
        save_model(job.graph(), job.folder / "model.onnx")

    @hookimpl
    def hal_open(self, folder, settings):
        model = _in_a_known_opset((folder / "model.onnx").read_bytes())
        return {"fault": self.fault, "model": model, **settings}


class Undeclared(BackendOptions):
    half: bool = False
    precision: Literal["high", "normal", "low"] | None = None


class Declared(BackendOptions):
    half: Annotated[bool, Lossy(0.01)] = False
    precision: Annotated[Literal["high", "low"], Lossy(1e-6)] = "high"


class Halving(Fake):
    """Either of its options makes it compute in fp16."""

    @hookimpl
    def hal_configure(self, request):
        for name in ("threads", "half", "precision"):
            request.applied(name)
        lossy = request.options.half or request.options.precision == "low"
        fault = "ComputesInFp16" if lossy else "Sound"
        return Settings(open={"threads": request.threads, "fault": fault})


_SPECIAL = {
    "HalvingUnsaid": {"options": Undeclared},
    "HalvingOpenly": {"options": Declared},
    "ConvertingOffByOne": {"fault": "OffByOne"},
    "ConvertingWithAGuard": {"fault": "Sound"},
    "ConvertingGuarded": {"fault": "KernelsHideNan"},
    "ConvertingGuardedInVain": {"fault": "AssumesNoNan"},
    "IgnoresAlpha": {"operators": frozenset({"Gemm"})},
    "RefusesFloat32": {"operators": frozenset({"Add"})},
    "Races": {"thread_safe": True},
    "RefusesSoftmax": {
        "operators": frozenset({"Softmax", "Tanh", "MaxPool", "AveragePool", "Flatten", "Gemm"})
    },
    "ClaimsFp16": {"fault": "Sound", "claims": ["cpu_fp16"]},
    "ClaimsVerbose": {"fault": "Sound", "claims": ["verbose"]},
    "DeclaresNonsense": {"fault": "Sound", "operators": frozenset({"Sofmax"})},
    "CrashesInAWorker": {"fault": "CrashesOnAbs", "isolate": True},
    "StaleExcuse": {"fault": "Sound", "known_differences": {"test_quantizelinear": "a tie, once"}},
    "FairExcuse": {"fault": "Sound", "known_differences": {"test_training_dropout": "random"}},
    "IneligibleExcuses": {
        "fault": "RefusesEverything",
        "known_differences": dict.fromkeys(INELIGIBLE + ELIGIBLE, "it differs"),
    },
    "BadExcuse": {"fault": "OffByOne", "known_differences": {"test_quantizelinear": "rounding"}},
}


def __getattr__(name):
    if not name[0].isupper():
        raise AttributeError(name)
    kind = next((kind for kind in (Converting, Halving) if name.startswith(kind.__name__)), Fake)
    return kind(name.lower(), **{"fault": name} | _SPECIAL.get(name, {}))
