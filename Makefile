PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --editable
# More processes than cores, since many of these tests wait for a scripted server.
QUICK := -m "not slow" -n 5 --dist worksteal
ALL := -n 5 --dist loadgroup --no-loadscope-reorder
POSIX := ab conversations eval load_shapes no_false_pass nothing_lost planners probe safe_defaults stop_rules tune
SCRIPTS := evalkit/commands/view/static/*.js

.PHONY: demo test pytest posix quick lint docs floors sample bench gpu sanitize llama ollama

demo: .venv/server
	$(BIN)/evalkit perf --api openai

test: .venv/dev llama ollama
	$(MAKE) --jobs 2 --no-print-directory lint pytest

# Huge pages make the tests' many imports cheaper. Other systems than glibc's ignore this.
pytest: .venv/dev
	GLIBC_TUNABLES=glibc.malloc.hugetlb=1 $(BIN)/pytest $(ALL)

# The main tests without Linux's own calls. On another system they run as they are.
posix: .venv/dev
	PYTHONPATH=$(CURDIR)/tests/support/posix $(BIN)/pytest $(QUICK) $(POSIX:%=tests/run/test_%.py)

quick: .venv/dev
	$(BIN)/pytest $(QUICK)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno lint --quiet $(SCRIPTS)
	DENO_NO_UPDATE_CHECK=1 $(BIN)/deno fmt --quiet --check --line-width 120 $(SCRIPTS)
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/python -m tests.support.reference > docs/commands.md
	$(BIN)/python -m tests.support.stub > evalkit/__init__.pyi

# The tests again, with every dependency at the lower bound that setup.cfg gives it, on the Python of many GPU images.
# transformers 5.17 loads no image processor for SmolVLM without torchvision.
floors: llama ollama
	python3.12 -m venv .venv/floors
	sed -nE 's/^ +([A-Za-z0-9_-]+)(\[.*\])?>=([0-9.]+).*/\1==\3/p' setup.cfg > .venv/floors/pins.txt
	.venv/floors/bin/pip install --quiet --constraint .venv/floors/pins.txt --editable ".[dev]" torchvision
	.venv/floors/bin/python -m benchmarks.gpu --rehearse --results .venv/floors/rehearsal
	.venv/floors/bin/pytest $(ALL)

# Real runs of the bundled server and of llama.cpp, for the notebooks, and the README's picture of a report.
sample: .venv/dev llama
	$(BIN)/python -m tests.support.sample

# Peers are optional: make bench VLLM_RS=path/to/vllm-rs EVALSCOPE=path/to/evalscope
bench: .venv/dev
	missed=0; \
	for benchmark in "client $(VLLM_RS:%=--vllm-rs %) $(EVALSCOPE:%=--evalscope %)" gate ab recipes reading capacity \
		batching holding causes explaining profiling stranger predicting viewing engine host; \
	do $(BIN)/python -m benchmarks.$$benchmark || missed=1; done; \
	exit $$missed

# Downloads nothing, so it installs nothing: it uses .venv if there is one, and else $(PYTHON).
# make gpu RESULTS=folder chooses where the results go, and REHEARSE=1 tries it all on a CPU.
gpu:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu $(RESULTS:%=--results %) $(if $(REHEARSE),--rehearse)

# The native reader's tests, with its random input, under AddressSanitizer and then ThreadSanitizer.
sanitize: .venv/dev
	for sanitizer in address thread; do $(BIN)/python -m tests.support.sanitized $$sanitizer || exit 1; done

# The tests run against llama.cpp's server and Ollama. Outside CI they are skipped if these cannot be had.
llama:
	@if [ ! -x .tools/bin/llama-server ] && ! command -v llama-server >/dev/null && command -v micromamba >/dev/null; \
	then micromamba create --yes --quiet --prefix "$(CURDIR)/.tools" --channel conda-forge 'llama.cpp=*=cpu*'; fi

ollama: llama
	@if [ ! -x .tools/ollama/bin/ollama ] && ! command -v ollama >/dev/null && command -v micromamba >/dev/null; \
	then micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/ollama" --channel conda-forge 'ollama=*=cpu*'; fi

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/server .venv/dev: setup.cfg constraints.txt evalkit/load/transports/_reader.c evalkit/plugin/_scan.c | $(BIN)/pip
	@echo "Installing into .venv, which takes some minutes."
	@$(PIP) ".[$(@F)]" > .venv/pip.log 2>&1 || { cat .venv/pip.log; exit 1; }
	@touch $@
