"""What `lower` and `check_ahead` promise a plugin and a user."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from huggingface_hub import hf_hub_download

import hal
from graph.lowered import (
    Fixed,
    assert_same,
    lowered,
    operators,
    plugin,
    read,
    reference,
    run,
    single,
    small_runtime,
    without,
)
from graphs import mlp, model, random
from hal.graph import check_ahead, legalize, simplify
from hal.plugin import Refusal
from hal.plugin.graph import attribute, constant, dimensions, narrow, origin, static_shape

X = {"x": random(2, 6)}


def graph(body, outputs="float[?, ?] y", inputs="float[2, 6] x", **weights):
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", **weights)


def test_shape_arithmetic_folds_and_stale_shapes_go():
    body = "s = Shape<end=1>(x) \n t = Concat<axis=0>(s, rest) \n r = Reshape(x, t) \n y = Relu(r)"
    proto = graph(body, "float[1, 3, 2] y", "float[n, 6] x", rest=[3, 2])
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("r", 1, [1, 3, 2]))
    fixed = lowered(proto, shapes={"x": (5, 6)})
    assert operators(fixed) == ["Reshape", "Relu"]
    assert static_shape(fixed.model.graph.outputs[0]) == (5, 3, 2)
    assert dimensions(lowered(proto).model.graph.outputs[0]) == ("n", 3, 2)


def test_outputs_that_are_inputs_repeats_or_constants():
    body = "a = Identity(x) \n b = Relu(x) \n c = Identity(b) \n d = Shape(unused)"
    outputs = "float[2, 6] a, float[2, 6] b, float[2, 6] c, int64[1] d"
    proto = graph(body, outputs, "float[2, 6] x, float[3] unused")
    for check in (without(), without("Identity"), without("Identity", "Reshape")):
        result = assert_same(proto, X | {"unused": random(3)}, check)
        assert [value.name for value in result.model.graph.inputs] == ["x"]
        assert [value.name for value in result.model.graph.outputs] == ["a", "b", "c"]
        assert list(result.constants) == ["d"]


def test_a_model_with_nothing_to_compute_leaves_an_empty_graph():
    result = lowered(graph("y = Shape(x)", "int64[2] y"))
    assert (operators(result), result.constants["y"].tolist()) == ([], [2, 6])


@pytest.mark.parametrize(
    ("op_type", "dtype", "expected"),
    [("ReduceMax", bool, False), ("ReduceMin", bool, True), ("ReduceMax", np.int8, -128)],
)
def test_the_extreme_of_no_items_is_that_of_its_dtype(op_type, dtype, expected):
    proto, _ = single(op_type, np.zeros((2, 0), dtype), Fixed([1]), keepdims=0)
    assert lowered(proto, small_runtime).constants["out0"].tolist() == [expected] * 2


def outright(*op_types, rewritten=()):
    def check(node):
        if node.op_type in op_types:
            raise hal.UnsupportedError("never")
        return without(*rewritten)(node)

    return check


def test_a_node_that_is_refused_outright_is_not_rewritten():
    proto = graph("[soft] a = Softplus(x) \n y = Neg(a)")
    assert "Softplus" not in operators(lowered(proto, without("Softplus")))
    own = {"Softplus": lambda b, node: b.op("Exp", node.inputs[0])}
    with pytest.raises(hal.UnsupportedError) as caught:
        lowered(proto, outright("Softplus"), rewrites=own)
    assert caught.value.refusals == (Refusal("soft", "Softplus", "never"),)


def test_an_outright_refusal_inside_a_rewrite_ends_only_that_rewrite():
    own = {"Neg": lambda b, node: b.op("Sub", 0, node.inputs[0])}
    check = outright("Sub", rewritten=["Neg"])
    assert operators(lowered(graph("y = Neg(x)"), check, rewrites=own)) == ["Mul"]


def test_an_outright_refusal_inside_a_subgraph_names_the_inner_node():
    body = """y = If(c) <then_branch = t () => (float[2, 6] a) { a = Neg(x) },
                         else_branch = e () => (float[2, 6] b) { b = Abs(x) }>"""
    with pytest.raises(hal.UnsupportedError, match="subgraph has a Neg that is refused: never"):
        lowered(graph(body, inputs="float[2, 6] x, bool c"), outright("Neg"))


def test_random_huge_and_quantized_constants_are_not_folded():
    noisy = graph("r = RandomNormal<shape=[2, 6]>() \n y = Add(x, r)")
    assert operators(lowered(noisy)) == ["RandomNormal", "Add"]
    huge = graph("z = ConstantOfShape(s) \n y = Add(x, z)", "float[?, ?, ?] y", s=[10**7, 2, 6])
    assert operators(lowered(huge)) == ["ConstantOfShape", "Add"]
    body = "w = DequantizeLinear(q, s) \n t = Transpose(w) \n y = MatMul(x, t)"
    quantized = graph(body, q=np.ones((3, 6), np.int8), s=np.float32(0.5))
    assert "DequantizeLinear" in operators(lowered(quantized))
    assert operators(assert_same(quantized, X, without("DequantizeLinear"))) == ["MatMul"]


def test_an_unused_optional_output_is_dropped():
    proto = graph("y, at = MaxPool<kernel_shape=[2]>(x)", "float[?, ?, ?] y", "float[1, 2, 6] x")
    assert [len(node.outputs) for node in lowered(proto).model.graph] == [1]


def test_fillings():
    body = "s = Shape(x) \n z = ConstantOfShape<value=float[1] {3}>(s) \n y = Add(x, z)"
    assert_same(graph(body, inputs="float[n, 6] x"), X, without("ConstantOfShape"))
    assert_same(graph("e = EyeLike<k=1>(x) \n y = Add(x, e)"), X, without("EyeLike"))


def test_integer_division_folds_towards_zero():
    body = "q = Div(a, b) \n f = Cast<to=1>(q) \n y = Add(x, f)"
    assert_same(graph(body, a=[-7, 7, -7, 7, 0, -8], b=[2, -2, -2, 2, 3, 2]), X)


def test_one_error_names_every_refused_node_of_the_model():
    body = "a = Det(x) \n [mine] b = Gelu(x) \n c = my.Op(x) \n d = Relu(c) \n y = Sum(a, b, d)"
    proto = graph(body, inputs="float[2, 2] x")
    proto.opset_import.add(domain="my", version=1)
    with pytest.raises(hal.UnsupportedError, match=r"(?s)Det_0.*not here.*mine.*'my'") as caught:
        lowered(proto, without("Det", "Gelu", "Erf", "Tanh", "Div"))
    found = [(refusal.node, refusal.op_type) for refusal in caught.value.refusals]
    assert found == [("Det_0", "Det"), ("mine", "Gelu"), ("Op_2", "Op")]


def test_legalize_returns_refusals_and_keeps_origins():
    draft = simplify(read(graph("a = Softplus(x) \n y = Det(a)", inputs="float[2, 2] x")))
    refused = legalize(draft, without("Softplus", "Det"))
    assert [(origin(node).index, reason) for node, reason in refused.items()] == [(1, "not here")]
    assert len(draft.nodes) > 2
    assert {origin(node).op_type for node in draft.nodes[:-1]} == {"Softplus"}


def test_a_plugins_rewrite_comes_first_and_cycles_end():
    proto = graph("y = Neg(x)")
    own = {"Neg": lambda b, node: b.op("Sub", 0, node.inputs[0])}
    assert operators(assert_same(proto, X, without("Neg"), rewrites=own)) == ["Sub"]
    assert "Mul" in operators(assert_same(proto, X, without("Neg", "Sub"), rewrites=own))
    with pytest.raises(hal.UnsupportedError):
        lowered(proto, without("Neg", "Sub", "Mul"), rewrites=own)


@pytest.mark.parametrize(
    ("proto", "cause"),
    [
        (graph("y = Add(x, missing)"), "nothing makes the value 'missing'"),
        (graph("y = Relu(z) \n z = Relu(y)"), "cycle"),
        (graph("y = Relu(x) \n y = Neg(x)"), "two nodes"),
        (graph("y = Add(x, w)", w=random(5)), "Add_0"),
        (graph("y = Add(x, w)", w=[1]), "Add_0"),
        (graph("y = Reshape(x, s)", s=[5, 2]), "Reshape_0"),
        (graph("y = Relu<beta=1>(x)"), "no attribute 'beta'"),
        (graph("y = Conv(x)"), "Conv_0"),
        (graph('y = Softmax<axis="last">(x)'), "Softmax_0"),
        (graph("y = Gather(x, i)", i=[2]), "index outside -2 to 1"),
        (single("Conv", random(1, 3, 5), Fixed(random(2, 4, 3)))[0], "3 channels"),
        (single("MaxPool", random(1, 3, 2), kernel_shape=[5])[0], "MaxPool_0"),
    ],
)
def test_an_invalid_model_is_a_model_error(proto, cause):
    with pytest.raises(hal.ModelError, match=cause):
        lowered(proto)


def test_unsorted_nodes_and_local_functions():
    text = """<ir_version: 10, opset_import: ["": 21, "own": 1]>
        g (float[2, 6] x) => (float[2, 6] y) { y = own.Leak<slope=0.3>(a) \n a = own.Leak(x) }
        <domain: "own", opset_import: ["": 21]>
        Leak <slope: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @slope>(p) }"""
    result = lowered(onnx.parser.parse_model(text))
    assert [attribute(node, "alpha") for node in result.model.graph] == pytest.approx([0.5, 0.3])


BRANCH = """y = If(c) <then_branch = t () => (float[2, 6] a) { a = Add(x, w) },
                       else_branch = e () => (float[2, 6] b) { b = Neg(x) }>"""
LOOP = """y, rows = Loop(n, go, x) <body = b (int64 i, bool c, float[2, 6] v) =>
          (bool d, float[2, 6] u, float[2, 6] r)
          { d = Identity(c) \n u = Mul(v, x) \n r = Neg(v) }>"""


def test_control_flow_is_unrolled_when_its_path_is_fixed():
    assert operators(assert_same(graph(BRANCH, c=True, w=random(6)), X)) == ["Add"]
    loop = graph(LOOP, "float[2, 6] y, float[?, 2, 6] rows", n=3, go=True)
    assert "Loop" not in operators(assert_same(loop, X))
    body = "s = SplitToSequence<axis=1>(x, n) \n y = SequenceAt(s, i)"
    assert operators(assert_same(graph(body, n=4, i=-1), X)) == ["Split"]


def test_control_flow_otherwise_stays_whole():
    branch = graph("w = Softplus(x) \n" + BRANCH, inputs="float[2, 6] x, bool c")
    for taken in (True, False):
        result = assert_same(branch, X | {"c": np.array(taken)}, without("Softplus", "Log1p"))
        assert operators(result)[-1] == "If"
    loop = graph(LOOP, "float[2, 6] y, float[?, 2, 6] rows", "float[2, 6] x, int64 n", go=True)
    assert operators(assert_same(loop, X | {"n": np.array(2)})) == ["Loop"]
    with pytest.raises(hal.UnsupportedError, match="If"):
        lowered(branch, without("If"))


def test_a_subgraph_is_refused_for_what_is_in_it():
    inputs = "float[2, 6] x, bool c"
    with pytest.raises(hal.UnsupportedError, match="subgraph has a Neg"):
        lowered(graph(BRANCH, inputs=inputs, w=random(6)), without("Neg"))
    with pytest.raises(hal.UnsupportedError, match="subgraph has a Unheard"):
        lowered(graph(BRANCH.replace("Neg", "Unheard"), inputs=inputs, w=random(6)))
    with pytest.raises(hal.UnsupportedError, match="can't take these inputs"):
        lowered(graph(BRANCH, inputs=inputs, w=random(5)))


def test_external_data_is_mapped_through_links(tmp_path):
    (tmp_path / "blobs").mkdir()
    onnx.save(
        mlp(32), tmp_path / "blobs/m", save_as_external_data=True, location="w", size_threshold=0
    )
    for name in "mw":
        (tmp_path / name).symlink_to(tmp_path / "blobs" / name)
    result, feeds = lowered(tmp_path / "m"), {"x": random(3, 32)}
    assert not constant(result.model.graph.initializers["w"]).flags.owndata
    np.testing.assert_array_equal(run(result, feeds)["y"], reference(mlp(32), feeds)["y"])


@pytest.mark.parametrize("rows", ["5", "rows"])
@pytest.mark.parametrize("step", ["Unsqueeze(ids, zero)", "Add(ids, zero)"])
def test_an_index_out_of_range_is_an_input_error(rows, step):
    inputs = f"float[{rows}, 2] x, int64[2] ids"
    result = lowered(graph(f"i = {step} \n y = Gather(x, i)", inputs=inputs, zero=[0]))
    if rows == "5":
        assert [limit.tensor for limit in result.limits] == ["ids" if "Unsq" in step else "i"]
    # Without the Gather, which ONNX Runtime would stop at by itself.
    (gather,) = (node for node in result.model.graph if node.outputs[0].name == "y")
    gather.replace_input_with(1, result.model.graph.initializers["zero"])
    gather.outputs[0].shape = None
    run(result, {"x": random(5, 2), "ids": np.array([-5, 4])})
    for bad in (5, -6):
        with pytest.raises(hal.InputError, match=f"index {bad}"):
            run(result, {"x": random(5, 2), "ids": np.array([0, bad])})


@pytest.mark.parametrize("op_type", ["Gather", "GatherElements", "GatherND"])
def test_the_runtime_never_sees_a_bad_computed_index(op_type):
    proto = graph(f"i = Neg(ids) \n y = {op_type}(x, i)", inputs="float[2, 6] x, int64[1, 2] ids")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    assert_same(proto, X | {"ids": np.array([[1, -1]])})
    with pytest.raises(hal.InputError, match="index -99"):
        run(lowered(proto), X | {"ids": np.array([[0, 99]])})
    assert_same(proto, X | {"ids": np.array([[1, -1]])}, without("Max", "Min", "Where"))


def test_each_column_of_gather_nd_has_its_own_limit():
    proto, _ = single("GatherND", random(2, 7), np.array([[1, 6]]))
    assert [(limit.low, limit.high) for limit in lowered(proto).limits] == [(-2, 1), (-7, 6)]


def test_check_ahead_raises_only_for_what_no_shape_can_cure():
    check_ahead(read(mlp()), plugin(small_runtime))
    fussy = graph("r = Reshape(x, s) \n y = Relu(r)", inputs="float[n] x", s=[7, 11])
    check_ahead(read(fussy), plugin(small_runtime))
    with pytest.raises(hal.UnsupportedError, match="Det"):
        check_ahead(read(graph("y = Det(x)", inputs="float[n, n] x")), plugin(small_runtime))
    fussy.graph.node[1].op_type = "Unheard"
    with pytest.raises(hal.UnsupportedError, match="Unheard"):
        check_ahead(read(fussy), plugin(small_runtime))
    with pytest.raises(hal.UnsupportedError, match="sequence"):
        check_ahead(read(graph("y = SequenceAt(x, i)", inputs="seq(float[2]) x", i=0)), plugin())


@pytest.mark.parametrize("start", [300, 2000, 10**6])
def test_shapes_too_small_for_the_model_give_no_verdict(start):
    tail = "t = Slice(x, start, end, axis) \n "
    bounds = {"inputs": "float[1, n] x", "start": [start], "end": [2**40], "axis": [1]}
    check_ahead(read(graph(tail + "y = Relu(t)", **bounds)), plugin(small_runtime))
    if start < 10**6:
        with pytest.raises(hal.UnsupportedError, match="can't run 1 of the model's nodes"):
            check_ahead(read(graph(tail + "y = NonZero(t)", **bounds)), plugin(small_runtime))


def test_narrowing():
    body = "a = Slice(x, low, high) \n y = Add(a, low)"
    proto = graph(body, "int64[?] y", "int64[4] x", low=[2], high=[2**63 - 1])
    narrowed = lowered(proto).model
    narrow(narrowed)
    cut, add = narrowed.graph
    assert {value.dtype for value in (*cut.inputs, *add.inputs, *add.outputs)} == {
        ir.DataType.INT32
    }
    assert constant(cut.inputs[2]) == [2**31 - 1]
    with pytest.raises(hal.UnsupportedError, match="doesn't fit int32"):
        narrow(lowered(graph("y = Add(x, big)", "int64[4] y", "int64[4] x", big=2**40)).model)


def test_work_grows_with_the_number_of_nodes():
    def checks(count):
        asked = []
        body = "\n".join(f"v{i + 1} = Gelu(v{i})" for i in range(count))
        proto = graph(body, f"float[2] v{count}", "float[2] v0")
        lowered(proto, lambda node: asked.append(node) or without("Gelu")(node))
        return len(asked)

    assert checks(200) <= 10 * checks(20)


@pytest.mark.parametrize(
    "name",
    [
        *(
            pytest.param(x, marks=pytest.mark.full)
            for x in ("mobilenetv3-small", "distilbert-sst2")
        ),
        "minilm",
    ],
)
def test_real_models(name, exported):
    path = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        if name == "minilm"
        else exported(name)
    )
    feeds = {}
    for spec in read(path).description.inputs:
        if spec.dtype == np.float32:
            feeds[spec.name] = random(2, *spec.shape[1:])
        else:
            feeds[spec.name] = np.array([[1, 1, 1, 0], [1, 1, 0, 0]]) * (
                2000 if "input" in spec.name else 1
            )
    proto, shapes = onnx.load(path), {name: array.shape for name, array in feeds.items()}

    def grouped_too(node):
        return None if node.op_type == "Conv" else small_runtime(node)

    assert_same(proto, feeds, grouped_too, shapes=shapes, atol=1e-4)
    assert_same(proto, feeds, without("LayerNormalization", "Gelu", "Erf", "HardSwish"), atol=1e-4)
