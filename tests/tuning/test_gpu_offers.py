"""What ONNX Runtime's plugin offers the tuner on a card, from a description of that card."""

from types import SimpleNamespace

import pytest

import hal
import random_networks
from hal.config import registry
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tuning.selection import _check_offered
from hal.tuning.target import Target

CARD = {"kind": "gpu", "index": 0, "vendor": "nvidia", "hardware": "NVIDIA H100", "emulated": False}
CARD |= {"counted": True}
RUNTIME = {
    "offers": [
        CARD | {"provider": "CUDAExecutionProvider", "automatic": True},
        CARD | {"provider": "TensorrtExecutionProvider", "automatic": False},
    ]
}


def target(**own):
    context = hal.Context(devices="gpu", options={"onnxruntime": own})
    return Target(registry.plugin("onnxruntime"), context, RUNTIME, "gpu")


def settings(network):
    """Each as the backend's options read it."""
    offers = target().offers(read_model(network[0], Cache(None)), "exhaustive", one_shape=True)
    contexts = (target(**offer.options, **offer.while_tuning).context for offer in offers)
    return [context.options["onnxruntime"] for context in contexts]


def test_cuda_gets_its_own_candidates_and_none_of_the_cpus():
    graph = {"graph_capture": True}
    assert settings(random_networks.encoder(layers=1, width=4, heads=2)) == [graph]
    assert settings(random_networks.resnet(blocks=(1,), width=2)) == [
        graph,
        {"prefer_nhwc": True},
        {"cudnn_conv_algo_search": "exhaustive"},
        {"cudnn_conv_algo_search": "default"},
    ]


def test_an_entry_may_still_switch_tunable_operators_on():
    model = read_model(random_networks.encoder(layers=1, width=4, heads=2)[0], Cache(None))
    _check_offered(
        SimpleNamespace(options={"tunable_ops": True}, lossy=False, derived=None), model, target()
    )
    with pytest.raises(hal.ContextError, match="tune_ops"):
        _check_offered(
            SimpleNamespace(options={"tune_ops": True}, lossy=False, derived=None), model, target()
        )


def test_two_providers_of_one_card_share_no_entry():
    assert str(target().hardware) == "gpu, cuda on NVIDIA H100"
    assert str(target(provider="trt").hardware) == "gpu, trt on NVIDIA H100"
