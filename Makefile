PYTHON ?= python3
VENV ?= .venv
DATA ?= ../shared/data
BIN := $(VENV)/bin
READY := $(VENV)/.ready
# These count the threads that work, which takes idle cores.
QUIET_TESTS := tests/conformance/test_real_backends.py
FULL := HAL_TEST_DATA=$(abspath $(DATA)) $(BIN)/pytest -q --full
BACKENDS := onnxruntime openvino armnn mindspore-lite litert

.PHONY: demo test lint runtimes models conformance soak lanes cuda bench bench-tuned lock

# A platform that can't have a runtime says why, and the demo goes on without it.
demo: $(READY)
	-$(BIN)/hal install armnn
	-$(BIN)/hal install mindspore-lite
	$(BIN)/python examples/demo.py

test: lint runtimes
	$(BIN)/pytest -q $(QUIET_TESTS)
	HAL_TEST_DATA=$(abspath $(DATA)) $(BIN)/pytest -q -n auto --maxprocesses 4 --ignore $(QUIET_TESTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32 --follow-imports silent \
		--exclude 'hal/runtime/worker/(process|loop)\.py' hal plugins/hal_onnxruntime plugins/hal_openvino \
		plugins/hal_litert
	$(BIN)/lint-imports

runtimes: $(READY)
	$(BIN)/hal install armnn
	$(BIN)/hal install mindspore-lite

conformance: runtimes
	$(BIN)/hal conformance $(BACKENDS) --markdown docs/operators.md
	$(BIN)/hal conformance armnn mindspore-lite --group operators --fallback onnxruntime --no-verify
	$(FULL) tests/conformance/test_ncnn_plugin.py

soak: runtimes
	$(FULL) -n 2 tests/production tests/compare tests/folders tests/compat \
		tests/test_published_*.py tests/test_trained_models.py

lanes: runtimes
	$(FULL) tests/lanes
	$(BIN)/python tests/options_page.py

# onnxruntime and onnxruntime-gpu install over each other, so they can't share an environment.
cuda:
	$(MAKE) VENV=.venv-cuda .venv-cuda/.ready
	.venv-cuda/bin/python -m pip uninstall --quiet --yes onnxruntime
	.venv-cuda/bin/python -m pip install --quiet "onnxruntime-gpu[cuda,cudnn]"
	.venv-cuda/bin/pytest -q -m cuda
	.venv-cuda/bin/python benchmarks/cuda.py

# PyTorch takes several gigabytes, so it has an environment of its own.
models: .venv-export/.ready
	.venv-export/bin/python benchmarks/export_models.py build/models $(MODELS)

bench: runtimes models
	$(BIN)/python benchmarks/overhead.py build/models $(DATA)
	$(BIN)/python benchmarks/start_up.py build/models/mobilenetv3-small.onnx build/models/resnet50.onnx
	$(BIN)/python benchmarks/compat.py
	$(BIN)/python benchmarks/service.py
	$(BIN)/python benchmarks/padding.py $(DATA)
	$(BIN)/python benchmarks/fallback.py build/models
	$(BIN)/python benchmarks/verification.py build/models
	$(BIN)/python benchmarks/compare.py
	$(BIN)/python benchmarks/folders.py
	$(BIN)/python benchmarks/recording.py

bench-tuned: runtimes models
	$(BIN)/python -m pip install --quiet --constraint requirements.lock -r benchmarks/requirements.txt
	$(BIN)/python benchmarks/tuned.py build/models $(DATA) --chart docs/tuned.svg
	$(BIN)/python benchmarks/applications.py build/models $(DATA)
	$(BIN)/python benchmarks/tuning_cost.py build/models $(DATA)

# Without the GPU and NPU providers, which the tests install apart.
lock:
	uv pip compile --quiet --universal --python-version 3.11 --extra all --group dev \
		--no-emit-package onnxruntime-ep-webgpu \
		--no-header --no-annotate pyproject.toml --output-file requirements.lock

$(READY): pyproject.toml requirements.lock
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-deps --editable .
	touch $@

.venv-export/.ready: benchmarks/export-requirements.txt
	$(PYTHON) -m venv .venv-export
	.venv-export/bin/python -m pip install --quiet --requirement $<
	touch $@
