import json
import re
import signal
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import psutil
import pytest
from click.testing import CliRunner

from hal.cli import main
from hal_conformance.results import OUTCOMES, Result, Run
from production.serving import eventually, names_below

AWKWARD = '<img src=x>&"|\x1b[31m[bold]'


def conformance(*arguments):
    result = CliRunner().invoke(main, ["conformance", *map(str, arguments)])
    assert isinstance(result.exception, SystemExit | None), result.exception
    return result


@pytest.fixture
def saved(tmp_path):
    def save(backend, *results):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
        path.write_text(json.dumps(Run(backend, "1", "1", True, True, 1.0, results).to_json()))
        return path

    return save


def node(name, outcome, operator="Add", reason="", float32=True):
    form = "constant" if name.endswith(":constant") else "shipped"
    return Result(name, "operators", outcome, reason, form, operator, float32=float32)


def test_json_has_the_counts_at_its_top_level(faulty):
    chosen = ["-k", "test_add", "-k", "test_softmax_example", "--group", "operators"]
    result = conformance(faulty("RefusesSoftmax").upper(), *chosen, "--json")
    found = json.loads(result.stdout)
    assert result.exit_code == 0
    assert [found[key] for key in ("pass", "refused", "wrong", "crash", "hang")] == [2, 1, 0, 0, 0]
    assert (found["forms"]["shipped"]["pass"], found["forms"]["constant"]["pass"]) == (1, 1)
    assert (found["pass_in_either_form"], found["whole"]) == (1, False)
    assert "no Softmax" in found["results"][-1]["reason"]


def test_a_failure_on_one_of_several_backends_fails_the_run(faulty, tmp_path):
    path = tmp_path / "results.json"
    result = conformance("onnxruntime", faulty("OffByOne"), "-k", "test_abs", "--save", path)
    assert result.exit_code == 1
    assert "WRONG test_abs: output 'y' differs in 60 of 60 values" in result.stdout
    assert "hal conformance offbyone -k test_abs" in result.stdout
    found = json.loads(path.read_text())
    assert (found["pass"], found["wrong"], len(found["runs"])) == (1, 1, 2)
    again = conformance("--from", path)
    assert (again.exit_code, again.stdout) == (1, result.stdout)


def test_a_context_file_reaches_the_cases(tmp_path):
    path = tmp_path / "context.json"
    path.write_text('{"devices": ["npu:77"]}')
    result = conformance("onnxruntime", "-k", "contract.closing", "--context", path)
    assert result.exit_code == 1
    assert "has no npu:77" in result.stdout
    path.write_text('{"cpu_fp16": true}')
    result = conformance("onnxruntime", "--context", path)
    assert result.exit_code == 2
    assert "give only devices" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "name a backend"),
        (["onnxruntim"], 1, "did you mean 'onnxruntime'"),
        (["onnxruntime", "-k", "no-such-case"], 2, "no case matches 'no-such-case'"),
        (["onnxruntime", "--group", "other"], 2, "--group"),
        (["onnxruntime", "--jobs", "0"], 2, "--jobs"),
        (["onnxruntime", "--html", "no/such/folder/a.html"], 2, "make its folder first"),
        (["--from", __file__], 1, "doesn't hold results"),
    ],
)
def test_a_mistake_gets_one_message(arguments, code, message):
    result = conformance(*arguments)
    assert (result.exit_code, result.stdout) == (code, "")
    assert message in result.stderr


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"runs": []}', '{"runs": [1]}', "null"])
def test_other_json_is_no_result(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    result = conformance("--from", tmp_path / "other.json")
    assert result.exit_code == 1
    assert "doesn't hold results" in result.stderr


def test_junit_keeps_refusals_apart_from_passes(saved, tmp_path):
    outcomes = ("pass", "refused", "permitted", "wrong", "crash", "hang")
    path = saved("one", *(node(outcome, outcome, reason=AWKWARD) for outcome in outcomes))
    conformance("--from", path, "--junit", tmp_path / "junit.xml")
    (suite,) = ElementTree.parse(tmp_path / "junit.xml").getroot()
    assert [suite.get(key) for key in ("tests", "skipped", "failures", "errors")] == list("6212")
    kinds = [[detail.tag for detail in case] for case in suite]
    assert kinds == [[], ["skipped"], ["skipped"], ["failure"], ["error"], ["error"]]


def test_the_support_table_counts_cases_and_not_forms(saved, tmp_path):
    old = saved("one", node("a", "wrong"))
    one = saved(
        "one",
        *(node("a", "pass"), node("a:constant", "pass")),
        *(node("b", "refused"), node("b:constant", "pass")),
        *(node("c", "refused"), node("d", "refused", "Det"), node("e", "permitted", "Bernoulli")),
        node("f", "refused", float32=False),
    )
    two = saved("two", node("a", "pass"), node("a:constant", "crash"))
    no_onnx = saved("three", Result("graphs.a", "graphs", "pass"))
    conformance(
        "--from",
        old,
        "--from",
        one,
        "--from",
        two,
        "--from",
        no_onnx,
        "--markdown",
        tmp_path / "table.md",
    )
    lines = (tmp_path / "table.md").read_text().splitlines()
    assert "| Pass in at least one form | 2 | 1 |" in lines
    assert [line for line in lines if line.startswith(("### ", "| Add", "| Ber", "| Det"))] == [
        "### In float32",
        "| Add | 2/3 † | 0/1, 1 FAILING |",
        "| Bernoulli | 0/1 ~1 | not run |",
        "| Det | - | not run |",
        "### In other types",
        "| Add | - | not run |",
    ]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def scoreboard(path):
    conformance("--from", path, "--html", page := path.with_suffix(".html"))
    text = page.read_text()
    main = re.sub("<input[^>]*>", "", text[text.index("<main>") : text.index("<script>")])
    return ElementTree.fromstring(main), text[: text.index("</style>")]


def test_the_scoreboard_shows_float32_apart_and_failures_by_cause(saved):
    rare = [node(f"int{n}", "crash", reason=f"no type {n}", float32=False) for n in range(6)]
    page, _ = scoreboard(saved("one", node("a", "pass"), node("b", "pass"), *rare))
    cells = {
        section.findtext("h2"): "".join(section.find(".//td").itertext())
        for section in page.findall("section[@class='matrix']")
    }
    assert cells["Operators in float32"] == "2/2"
    assert cells["Operators in other types"].startswith("0/6 6 failing")
    (cause,) = page.find("details[@class='failures']/ul")
    assert cause.findtext("details/summary") == "6 results have this cause"


def test_the_legend_has_every_colour_and_a_bar_counts_each_case_once(saved):
    results = [node(outcome, outcome) for outcome in OUTCOMES]
    page, style = scoreboard(saved("one", *results, node("wrong:constant", "permitted")))
    rules = re.findall(r"^(.*) { color: (light-dark.*); }", style, re.MULTILINE)
    colours = {name: colour for names, colour in rules for name in re.findall(r"\w+", names)}
    legend = {entry[0].get("class"): entry[1].text for entry in page.find("ul[@class='legend']")}
    assert sorted(colours[name] for name in legend) == sorted(set(colours.values()))
    for name, words in legend.items():
        assert {other for other in colours if colours[other] == colours[name]} == {
            *words.split(", ")
        }
    bar = {part.get("class"): part.get("style") for part in page.find(".//span[@class='bar']")}
    assert bar == {"pass": "flex:1", "permitted": "flex:1", "wrong": "flex:3", "refused": "flex:1"}


def test_names_stay_text_everywhere(saved, tmp_path):
    results = [node(AWKWARD, "wrong", AWKWARD, AWKWARD), Result(AWKWARD, "graphs", "hang", AWKWARD)]
    html, markdown = tmp_path / "board.html", tmp_path / "table.md"
    result = conformance("--from", saved(AWKWARD, *results), "--html", html, "--markdown", markdown)
    assert "[bold]" in result.stdout
    page = Page(html.read_text())
    assert "<img src=x>" in page.text
    assert "img" not in page.tags
    assert not page.attributes & {"src", "href"}, "the page must need no other file"
    assert r'| \<img src=x\>\&"\|' in markdown.read_text()
    assert "\x1b" not in result.stdout + html.read_text() + markdown.read_text()


def test_ctrl_c_ends_a_hung_case_and_leaves_nothing(faulty, tmp_path, monkeypatch):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    command = ["-m", "hal_conformance", faulty("HangsOnAbs"), "-k", "test_abs", "--timeout", "500"]
    with psutil.Popen(
        [sys.executable, *command],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        eventually(lambda: process.poll() is not None or "cache" in names_below(scratch))
        children = process.children(recursive=True)
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=120)
    assert "Traceback" not in errors
    assert children
    assert not any(child.is_running() for child in children)
    assert not list(scratch.iterdir())


def test_pytest_shows_passes_refusals_and_failures(faulty, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "from hal_conformance.testing import ConformanceTests\n"
        "class TestIt(ConformanceTests):\n"
        f"    backend = {faulty('RefusesSoftmax')!r}\n"
        "    groups = ['operators']\n"
    )
    cases = ("test_add", "test_softmax_example", "declared.Softmax")
    chosen = [f"test_it.py::TestIt::test_case[{case}]" for case in cases]
    command = [sys.executable, "-m", "pytest", "-q", *chosen]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 failed, 1 passed, 1 skipped in" in result.stdout, result.stdout
    assert "WRONG declared.Softmax" in result.stdout
