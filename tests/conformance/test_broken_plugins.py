"""A broken plugin is listed with its reason, and harms no other."""

import numpy as np
import pytest

import graphs
import hal

HEADER = "from hal.plugin import hookimpl\nfrom faulty import Fake\n"
BROKEN = {
    "atimport": ("import a_missing_library", "No module named 'a_missing_library'"),
    "exits": ("raise SystemExit('no licence')", "no licence"),
    "signature": (
        "class Plugin(Fake):\n @hookimpl\n def hal_open(self, modle): ...\n"
        "plugin = Plugin('signature', 'Sound')",
        "modle",
    ),
    "unknownhook": (
        "class Plugin(Fake):\n @hookimpl\n def hal_opn(self): ...\n"
        "plugin = Plugin('unknownhook', 'Sound')",
        "unknown hook 'hal_opn'",
    ),
    "future": ("plugin = Fake('future', 'Sound', api_version=99)", "targets plugin API 99"),
    "misnamed": ("plugin = Fake('other', 'Sound')", "calls itself 'other'"),
    "noruntime": (
        "plugin = Fake('noruntime', 'Sound', module='absent', install_hint='get it')",
        "run `get it`",
    ),
}


def test_each_is_listed_with_its_reason_and_the_rest_work(install, faulty):
    for name, (source, _) in BROKEN.items():
        install(name, {name: f"broken_{name}:plugin"}, **{f"broken_{name}": HEADER + source})
    # First in the alphabet and on the path, and still it doesn't get the name.
    install("a_rival", {"onnxruntime": "faulty:OffByOne"})
    sound = faulty("Sound")

    listed = {info.name: info for info in hal.backends()}

    for name, (_, reason) in BROKEN.items():
        assert not listed[name].available
        assert reason in listed[name].reason
        with pytest.raises(hal.BackendUnavailableError, match=name):
            hal.load(graphs.mlp(), name)
    rival = listed["onnxruntime (a-rival)"]
    assert not rival.available
    assert "already taken by inference-hal" in rival.reason
    x = graphs.random(2, 8)
    for name in ("onnxruntime", sound):
        assert listed[name].available
        with hal.load(graphs.mlp(), name) as session:
            np.testing.assert_allclose(session.run(x)["y"], graphs.mlp_result(x), atol=1e-5)
