"""The host halves of the faulty backends. Each entry point names an attribute of this module."""

from pathlib import Path

from hal.plugin import Backend, Settings, hookimpl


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
        return {"fault": self.fault, "model": model.read(), **settings}


_SPECIAL = {
    "Races": {"thread_safe": True},
    "RefusesSoftmax": {
        "operators": frozenset({"Softmax", "Tanh", "MaxPool", "AveragePool", "Flatten", "Gemm"})
    },
    "ClaimsFp16": {"fault": "Sound", "claims": ["cpu_fp16"]},
    "ClaimsVerbose": {"fault": "Sound", "claims": ["verbose"]},
    "DeclaresNonsense": {"fault": "Sound", "operators": frozenset({"Sofmax"})},
    "CrashesInAWorker": {"fault": "CrashesOnAbs", "isolate": True},
    "StaleExcuse": {"fault": "Sound", "known_differences": {"test_relu": "it used to differ"}},
    "FairExcuse": {"fault": "Sound", "known_differences": {"test_training_dropout": "random"}},
    "BadExcuse": {"fault": "OffByOne", "known_differences": {"test_relu": "rounding"}},
}


def __getattr__(name):
    if not name[0].isupper():
        raise AttributeError(name)
    return Fake(name.lower(), **{"fault": name} | _SPECIAL.get(name, {}))
