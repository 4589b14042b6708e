"""`hal compare`, what it saves, and the command that a MismatchError prints."""

import json
import os
import shlex

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphs
import hal
import resnet
from hal.cli import main
from hal.cli.command import ContextCommand
from hal.config.command_line import flags

FAULT = "-b planted --option planted.node=block2/conv1"
PIXELS = graphs.random(1, 3, 32, 32)


@pytest.fixture(autouse=True)
def _folder_with_a_model(tmp_path, monkeypatch, planted):
    monkeypatch.chdir(tmp_path)
    onnx.save(resnet.resnet18(8, 32), "m.onnx", save_as_external_data=True, location="m.data")
    np.savez("in.npz", pixels=PIXELS)


def run(line):
    return CliRunner().invoke(main, shlex.split(line)[1:], catch_exceptions=False)


def compare(arguments):
    return run(f"hal compare m.onnx in.npz {arguments}")


def report(line):
    result = run(f"{line} --json")
    parsed = json.loads(result.stdout, parse_constant=pytest.fail)
    assert result.exit_code == (not parsed["matches"])
    return parsed


@pytest.mark.parametrize("sides", ["-b armnn -b mindspore-lite", "-b openvino"])
def test_real_backends_agree_in_every_node(sides):
    result = compare(f"{sides} --search")
    assert result.exit_code == 0
    assert "Each node agrees" in result.stdout


def test_a_mismatch_names_the_node_and_a_tolerance_that_passes():
    result = compare(f"{FAULT} -b onnxruntime")
    assert result.exit_code == 1
    assert "First node to diverge: 'block2/conv1' (Conv)" in result.stdout
    passing = float(next(x for x in result.stdout.splitlines() if "logits" in x).split()[-1])
    assert compare(f"{FAULT} --tolerance {passing}").exit_code == 0
    assert compare(f"{FAULT} --tolerance {passing * 0.9} --no-search").exit_code == 1


def test_json_is_strict_even_with_nans():
    found = report(f"hal compare m.onnx {FAULT} --option planted.fault=nan --dim n=2")
    (output,) = found["outputs"]
    assert (output["nans"], output["passing_tolerance"]) == ({"expected": 0, "actual": 2000}, None)
    assert (found["expected"], found["divergence"]["node"]) == ("onnxruntime", "block2/conv1")


@pytest.mark.parametrize(
    ("arguments", "nodes"),
    [
        (FAULT, ["block2/conv1"]),
        (f"{FAULT} --option planted.fault=raise", ["block2/conv1"]),
        (f"{FAULT} --option planted.fused_with=block1/relu2", ["block1/relu2", "block2/conv1"]),
        ("-b planted --versus faulty.json", ["block0/add"]),
        (f"{FAULT} --fallback onnxruntime --force-unsupported 0,Relu", ["block2/conv1"]),
        ("-b planted --cpu-fp16 --tolerance 5e-4", None),
    ],
)
def test_the_saved_pair_reproduces_the_mismatch(tmp_path, arguments, nodes):
    (tmp_path / "faulty.json").write_text('{"options": {"planted": {"node": "block0/add"}}}')
    first = report(f"hal compare m.onnx in.npz {arguments} --save 'bug report'")
    for name in ("m.onnx", "m.data", "in.npz", "faulty.json"):
        os.remove(name)
    saved = onnx.load(first["saved"]["model"])
    onnx.checker.check_model(saved)
    assert [node.name for node in saved.graph.node] == nodes or not nodes
    assert len(saved.graph.node) < 25
    again = report((tmp_path / "bug report" / "command.txt").read_text())
    assert not again["matches"]
    assert again["divergence"]["cause"] == first["divergence"]["cause"]


def test_a_comparison_writes_nothing_unasked_and_overwrites_nothing(tmp_path):
    before = sorted(tmp_path.iterdir())
    assert "No model was saved" in compare("-b planted --save new").stdout
    refused = compare(f"{FAULT} --save .")
    assert (refused.exit_code, "new or empty folder" in refused.stderr) == (2, True)
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("-b planted -b armnn -b openvino", 2, "two sides"),
        ("--tolerance nan", 2, "tolerance"),
        ("--save out --no-search", 2, "needs the search"),
        ("-b plantd", 1, "did you mean 'planted'"),
        ("-b planted --option planted.most_outputs=0", 1, "can't give so many"),
    ],
)
def test_mistakes_get_one_message(arguments, code, message):
    result = compare(arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


def test_bad_inputs_are_no_mismatch():
    with pytest.raises(hal.InputError, match="batch axis"):
        hal.compare("m.onnx", PIXELS[0], "planted")


def test_names_from_the_model_stay_text(planted):
    model = graphs.model("(float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].name = name = "\x1b[2Jnode"
    assert "\x1b" not in str(hal.compare(model, [1, 2], planted.side(node=name)))


def mismatch(model, context):
    with hal.load(model, "planted", context) as session, pytest.raises(hal.MismatchError) as raised:
        session.run(PIXELS)
    return str(raised.value)


def test_the_command_in_a_mismatch_error_can_be_pasted(planted, shell):
    os.rename("m.onnx", name := "new\nline \udcff'.onnx")
    context = planted.side(node="block2/conv1")[1].replace(dump_dir="it's $(here) 模型", threads=1)
    command = mismatch(name, context).splitlines()[-1]
    assert command.isprintable()
    result = shell(command)
    assert result.returncode == 1
    assert "First node to diverge: 'block2/conv1'" in result.stdout


def test_without_dump_dir_the_error_says_what_to_save(planted, tmp_path):
    before = sorted(tmp_path.iterdir())
    message = mismatch(onnx.load("m.onnx"), planted.side(node="conv")[1])
    assert "save the model as MODEL.onnx and the inputs as INPUTS.npz" in message
    assert message.endswith("compare MODEL.onnx INPUTS.npz -b planted --option planted.node=conv")
    assert sorted(tmp_path.iterdir()) == before


def test_flags_give_back_the_context():
    context = hal.Context(
        bind_mode="mid_cpu",
        devices=["gpu:1", "cpu"],
        gpu_fp16=True,
        fast_math=False,
        timeout=0.5,
        fallback="openvino",
        force_unsupported=["Relu", "a b"],
        options={
            "armnn": {"compute": ["CpuAcc", "CpuRef"]},
            "onnxruntime": {"spinning": False, "provider_options": {"some-key": "a,b=c"}},
        },
        run_options={"onnxruntime": {"memory.enable_memory_arena_shrinkage": "cpu:0"}},
    )
    parsed, arguments = [], list(flags(context.replace(name="api"), "armnn", "onnxruntime"))
    command = ContextCommand("x", callback=lambda context: parsed.append(context))
    CliRunner().invoke(command, arguments, catch_exceptions=False)
    assert parsed == [context]
