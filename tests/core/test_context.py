import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hal


def test_a_context_is_immutable_all_the_way_down():
    context = hal.Context(devices=["npu", "cpu"], options={"onnxruntime": {"spinning": False}})
    with pytest.raises(hal.ContextError, match="replace"):
        context.threads = 3
    with pytest.raises(hal.ContextError, match="replace"):
        context.options["onnxruntime"]["spinning"] = True
    assert context.devices == ("npu", "cpu")
    assert {context: 1}[pickle.loads(pickle.dumps(context))] == 1


def test_replace_and_without_give_validated_copies():
    context = hal.Context(threads=2, verify=False)
    assert context.replace(threads=3) == hal.Context(threads=3, verify=False)
    assert context.without("threads") == hal.Context(verify=False)
    assert repr(context.replace(bind_mode=1)) == (
        "Context(threads=2, bind_mode='higher_cpu', verify=False)"
    )
    with pytest.raises(hal.ContextError, match="threads"):
        context.replace(threads=0)
    with pytest.raises(hal.ContextError, match="did you mean 'threads'"):
        context.without("thread")


@pytest.mark.parametrize("spelling", ["higher_cpu", "HIGHER_CPU", "higher-cpu", 1, hal.BindMode(1)])
def test_bind_mode_spellings(spelling):
    assert hal.Context(bind_mode=spelling).bind_mode is hal.BindMode.HIGHER_CPU


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"threads": 0}, "0 for threads: should be greater than or equal to 1"),
        ({"threads": 10**6}, "less than or equal to 1024"),
        ({"threads": True}, "expected a number"),
        ({"threads": 1.5}, "threads"),
        ({"treads": 2}, "did you mean 'threads'"),
        ({"bind_mode": "high_cpu"}, "did you mean 'higher_cpu'"),
        ({"bind_mode": True}, "bind_mode"),
        ({"cores": [0, 0]}, "none twice"),
        ({"cores": [-1]}, "cores"),
        ({"devices": []}, "at least one"),
        ({"devices": ["cuda"]}, "expected cpu, gpu"),
        ({"timeout": 0}, "timeout"),
        ({"timeout": float("nan")}, "finite"),
        ({"options": {"onnxruntim": {}}}, "did you mean 'onnxruntime'"),
        ({"options": {"onnxruntime": {"spining": True}}}, "did you mean 'spinning'"),
        ({"options": {"onnxruntime": {"spinning": "often"}}}, "spinning"),
        ({"options": {"onnxruntime": {}, "OnnxRuntime": {}}}, "twice"),
    ],
)
def test_bad_values_name_the_cause(fields, message):
    with pytest.raises(hal.ContextError, match=message):
        hal.Context(**fields)


TOML = 'threads = 2\nbind-mode = "Higher_CPU"\n[options.ONNXRuntime]\nspinning = false\n'
JSON = '{"threads": 2,\n"bind_mode": 1,\n"options": {"onnxruntime": {"spinning": false}}}'


@pytest.mark.parametrize(("name", "text"), [("c.toml", TOML), ("C.JSON", JSON)])
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_files_read_the_same_however_they_were_saved(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert hal.Context.from_file(tmp_path / name) == hal.Context(
        threads=2, bind_mode="higher_cpu", options={"onnxruntime": {"spinning": False}}
    )


def test_a_path_in_a_file_is_relative_to_that_file(tmp_path):
    (tmp_path / "c.toml").write_text('cache_dir = "kept"')
    assert hal.Context.from_file(tmp_path / "c.toml").cache_dir == tmp_path / "kept"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.toml", b"threads = ", "not valid TOML"),
        ("c.toml", b"bind_mode = 1\nbind-mode = 2", "given twice"),
        ("c.toml", b"thread = 1", "did you mean 'threads'"),
        ("c.toml", "threads = 1".encode("utf-16"), "save it as UTF-8"),
        ("c.json", b'{"threads": 1, "threads": 2}', "given twice"),
        ("c.json", b"[1]", "table of options"),
        pytest.param("c.json", b"[" * 100_000, "not valid JSON", id="deep"),
        pytest.param("c.json", b" " * (2 << 20), "1 MiB", id="large"),
        ("c.yaml", b"threads: 1", ".toml or .json"),
    ],
)
def test_bad_files_name_the_file_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(hal.ContextError, match=f"{name}: .*{message}"):
        hal.Context.from_file(tmp_path / name)


NAMES = st.sampled_from([*hal.Context.model_fields, "onnxruntime", "spinning", "self"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=2),
    max_leaves=5,
)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(fields=st.dictionaries(NAMES, VALUES, max_size=2))
def test_any_file_gives_a_context_or_a_context_error(tmp_path_factory, fields):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(fields))
    try:
        context = hal.Context.from_file(path)
    except hal.ContextError:
        return
    assert context.replace() == context
