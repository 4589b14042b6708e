"""Converting ONNX and TensorFlow Lite files to the runtime's own formats."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import numpy as np

from .child import CRASHES, run_in_child
from .models import build_in_child, predict, require_memory, spec_of
from .runtime import lite

_UNTRUSTED_FUSIONS = (
    "MulAddFusion",  # After a convolution, it scales the wrong axis.
    # These also change the first node's result for its other users.
    "MatMulActivationFusion",
    "SigmoidMulFusion",
    # These make a GELU, whose kernel approximates erf with a short series.
    "OnnxGeLUFusion",
    "TfGeLUFusion",
    # These make a layer normalisation, whose kernel skips rows.
    "OnnxLayerNormFusion",
    "OnnxLayerNormFusion2",
    "TfNormFusion",
    # These match large patterns loosely, and haven't been seen to be right.
    "EncoderLayerFusion",
    "GroupNormFusion",
    "MultiHeadAttentionFusion",
    "ResizeFusion",
    "TensorDotFusion",
)
# Each pass takes long over a large graph, and these look for what hal never writes.
_NEEDLESS_FUSIONS = """AddConcatActivationFusion AffineActivationFusion AffineFusion
BatchMatMulFusion CastFusion ConvTupleActivationFusion ConvTupleGetItemFusion FullConnectedFusion
FullconnectedAddFusion PReluFusion QuantDtypeCastFusion TfBidirectionGruFusion
TfLstmCellFusion TfliteLstmCellFusion TfliteRelPosMultiHeadAttentionFusion glu_fusion
tf_bidirection_gru_cf_fusion"""


def _require_disk_space(model: str) -> None:
    with tempfile.TemporaryFile(dir=os.path.dirname(model)) as file:
        os.posix_fallocate(file.fileno(), 0, 2 * os.path.getsize(model) + (1 << 20))


def run_converter(source: str, target: str, device: dict[str, Any]) -> None:
    converter, (name, extension) = lite.Converter(), os.path.splitext(target)
    from_onnx = source.endswith(".onnx")
    converter.save_type = getattr(lite.ModelType, "MINDIR_LITE" if extension == ".ms" else "MINDIR")
    skipped = [*_UNTRUSTED_FUSIONS, *(_NEEDLESS_FUSIONS.split() if from_onnx else ())]
    converter.set_config_info("registry", {"fusion_blacklists": ",".join(skipped)})
    if device["kind"] == "npu":  # The network is compiled now, so this is when precision counts.
        converter.optimize = "ascend_oriented"
        settings = {key: str(value) for key, value in device["settings"].items()}
        settings.pop("rank_id", None)
        converter.set_config_info("ascend_context", settings)
    converter.convert(lite.FmkType.ONNX if from_onnx else lite.FmkType.TFLITE, source, name)


def convert(folder: str, source: str, target: str, device: dict[str, Any], run: bool) -> None:
    """Convert `source`, an ONNX or TFLite file, to the file `target`, both in `folder`."""

    def work() -> None:
        os.chdir(folder)  # The converter can't take every path, and this keeps its files here.
        run_converter(source, target, device)
        if device["kind"] != "cpu":  # The parent may hold it, and its driver survives no fork.
            return
        # Many networks convert and then have no kernel, which is better learnt now than later.
        model = build_in_child(target, device)
        if run:
            specs = map(spec_of, model.get_inputs())
            predict(model, {x["name"]: np.zeros(x["shape"], x["dtype"]) for x in specs})

    failure = run_in_child(work)
    # A crash is the model's fault only if it happens again.
    if failure and failure.signal_number in CRASHES:
        failure = run_in_child(work)
    if not failure:
        return
    if failure.is_environment_fault:
        raise OSError(f"the converter {failure}")
    _require_disk_space(os.path.join(folder, source))
    require_memory(os.path.join(folder, source))
    raise NotImplementedError(f"the converter {failure}")
