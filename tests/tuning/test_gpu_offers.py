"""What ONNX Runtime's plugin offers the tuner on a card, from a description of that card."""

import hal
import random_networks
from hal.config import registry
from hal.model import read_model
from hal.storage.cache import Cache
from hal.tuning.target import Target

CARD = {"kind": "gpu", "index": 0, "vendor": "nvidia", "hardware": "NVIDIA H100", "emulated": False}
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
    graph, tunable = {"graph_capture": True}, {"tunable_ops": True, "tune_ops": True}
    assert settings(random_networks.encoder(layers=1, width=4, heads=2)) == [graph, tunable]
    assert settings(random_networks.resnet(blocks=(1,), width=2)) == [
        graph,
        {"prefer_nhwc": True},
        {"cudnn_conv_algo_search": "exhaustive"},
        {"cudnn_conv_algo_search": "default"},
        tunable,
    ]


def test_two_providers_of_one_card_share_no_entry():
    assert str(target().hardware) == "gpu, cuda on NVIDIA H100"
    assert str(target(provider="trt").hardware) == "gpu, trt on NVIDIA H100"
