"""Export the trained models that the benchmarks and the extended tests use.

`make models` runs this in an environment of its own, because PyTorch is large. The models are
left exactly as PyTorch writes them.
"""

import argparse
import os
import tempfile
from pathlib import Path

import timm
import torch
import transformers

BATCH, TOKENS = torch.export.Dim("batch"), torch.export.Dim("tokens", max=512)


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        return self.model(*inputs)[0]


def image_classifier(model):
    return model, {"pixels": torch.randn(2, 3, 224, 224)}, [{0: BATCH}], "logits"


def from_timm(name):
    return lambda: image_classifier(timm.create_model(name, pretrained=True))


def vit():
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return image_classifier(FirstOutput(model))


def distilbert():
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    inputs = {
        name: torch.ones(2, 16, dtype=torch.int64) for name in ("input_ids", "attention_mask")
    }
    return FirstOutput(model), inputs, [{0: BATCH, 1: TOKENS}] * 2, "logits"


def whisper_encoder():
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return FirstOutput(model), {"features": torch.randn(2, 80, 3000)}, [{0: BATCH}], "states"


class NextToken(torch.nn.Module):
    """One step of generation. `past` has each layer's keys and values in turn."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        ids, *past = inputs
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def distilgpt2():
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    past = {f"past_{number}": torch.randn(1, 12, 5, 64) for number in range(12)}
    inputs = {"input_ids": torch.ones(1, 1, dtype=torch.int64), **past}
    outputs = " ".join(["logits", *(name.replace("past", "present") for name in past)])
    return NextToken(model), inputs, [None] + [{2: TOKENS}] * len(past), outputs


MODELS = {
    "resnet18": from_timm("resnet18.a1_in1k"),
    "resnet50": from_timm("resnet50.a1_in1k"),
    "mobilenetv3-small": from_timm("mobilenetv3_small_100.lamb_in1k"),
    "vit-base": vit,
    "distilbert-sst2": distilbert,
    "whisper-tiny-encoder": whisper_encoder,
    "distilgpt2": distilgpt2,
}


def export(name, folder):
    model, inputs, dynamic, outputs = MODELS[name]()
    takes_a_tuple = isinstance(model, FirstOutput | NextToken)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        torch.onnx.export(
            model.eval(),
            tuple(inputs.values()),
            Path(staging, f"{name}.onnx"),
            input_names=list(inputs),
            output_names=outputs.split(),
            dynamic_shapes=(tuple(dynamic),) if takes_a_tuple else tuple(dynamic),
            verbose=False,
        )
        # The weights move first, so that a model which is there is whole.
        for file in sorted(os.listdir(staging), reverse=True):
            Path(staging, file).replace(folder / file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help=f"among {', '.join(MODELS)}; all by default")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or MODELS:
        if not (arguments.folder / f"{name}.onnx").exists():
            print(f"Exporting {name}")
            export(name, arguments.folder)


if __name__ == "__main__":
    main()
