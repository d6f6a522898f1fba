PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
# dvc.yaml calls `python`, which must be the environment's.
export PATH := $(BIN):$(PATH)
# Tests and benchmarks start many processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-gpu test-oldest test-quick lint manual versions test-whole test-consumers test-llama test-runtimes bench pins

run: .venv/installed  ## the whole pipeline, as params.yaml sets it
	"$(BIN)/dvc" repro
	@LMSTAGES_HOME=. "$(BIN)/lmstages" evaluate

test: .venv/installed test-gpu
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest --numprocesses 2 --dist worksteal

# A process cannot take the simulated GPU out again, so these tests have a run of their own.
test-gpu: .venv/installed  ## on the real GPU or, with a CPU build of torch, on the simulated one
	OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 PYTHONPATH="$(CURDIR)/tests/gpu/simulator" \
		"$(BIN)/python" -m pytest --numprocesses 2 --dist worksteal -m gpu tests/gpu

QUICK := tests/corpus tests/windows tests/reporting tests/planning/test_versions.py tests/scoring/test_metrics.py \
	tests/run/test_caching.py

test-quick: .venv/installed  ## under a minute on two cores
	OMP_NUM_THREADS=1 "$(BIN)/python" -m pytest --numprocesses 2 -m 'not slow' $(QUICK)

OLD := $(CURDIR)/.venv-oldest/bin
OLD_PYTEST := OMP_NUM_THREADS=1 "$(OLD)/python" -m pytest --numprocesses 2 --dist worksteal

# The tests of code that calls transformers, torch, tokenizers, datasets, pyarrow, the hub's client or DVC.
VERSIONED := tests/corpus tests/export tests/models tests/scoring tests/tokens tests/result/formats tests/tensors tests/util/test_worker.py \
	tests/pipeline/test_sampled_replies.py \
	tests/compat/test_original_digests.py tests/test_api.py tests/store/test_sharing.py \
	tests/cli/test_dvc.py::test_repro_and_the_api_reuse_each_other_s_results \
	tests/planning/test_versions.py::test_the_code_is_as_recorded_for_its_version

test-oldest: .venv/installed  ## the oldest supported versions, those of the papers' loaders, and the last transformers 4
	tests/environments/install oldest
	$(OLD_PYTEST) -m 'not whole and not consumers and not runtimes and not newest' $(VERSIONED)
	tests/environments/install papers
	$(OLD_PYTEST) tests/compat/test_records.py tests/compat/test_scripts.py tests/tokens/test_slow.py
	"$(BIN)/pip" install --quiet --upgrade --no-deps --no-compile --target .venv-last4 --requirement tests/environments/last4.txt
	PYTHONPATH=.venv-last4 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 "$(BIN)/python" -m pytest tests/scoring/test_windows_alone.py

manual: .venv/installed  ## write the tables of keys and metrics
	"$(BIN)/python" -m tests.manual

versions: .venv/installed  ## accept the digests of the stages that load a model, if their golden outputs allow it
	"$(BIN)/python" -m tests.planning.golden

lint: .venv/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

test-whole: .venv/installed  ## real models on whole corpora: about an hour on two cores
	"$(BIN)/python" -m pytest -m whole --capture=no

test-consumers: .venv-consumers/installed
	.venv-consumers/bin/python -m pytest -m consumers tests/export tests/compat

LLAMA_BUILDS := 6191 8606 9222
LLAMA_TESTS := $(addprefix tests/models/test_,llama_library.py llama_programs.py gguf.py)

test-llama: .venv/installed  ## engine=llama_cpp on builds from conda-forge, each beside its own llama-perplexity
	for build in $(LLAMA_BUILDS); do \
		test -d .venv-llama-$$build || micromamba create -yq -p "$(CURDIR)/.venv-llama-$$build" -c conda-forge llama.cpp=$$build; \
		PATH="$(CURDIR)/.venv-llama-$$build/bin:$$PATH" "$(BIN)/python" -m pytest -m '' $(LLAMA_TESTS) || exit; \
	done

test-runtimes: .venv-runtimes/installed
	TRITON_INTERPRET=1 .venv-runtimes/bin/python -m pytest -m runtimes tests/scoring/test_kernels.py
	.venv-runtimes/bin/python -m pytest -m runtimes tests/models

bench: .venv/peers
	test -x "$(OLD)/python" || tests/environments/install oldest
	tests/environments/install papers
	"$(BIN)/python" -m benchmarks

pins: .venv/peers  ## record the versions that are installed now
	"$(BIN)/pip" freeze --exclude-editable | sed 's/+.*//' > constraints.txt

.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[test]'
	touch $@

.venv/peers: .venv/installed
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt --editable '.[peers]'
	touch $@

# llm-compressor needs an older transformers than the pinned one.
.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install --quiet $$(grep '^torch==' constraints.txt) --editable '.[$*]'
	touch $@
