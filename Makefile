# Each target sets up what it needs, in .venv and build/.
PYTHON ?= python3
VENV ?= .venv
BUILD := build/dev
PINNED := build/pinned
JOBS ?= $(shell nproc)
export PATH := $(abspath $(VENV))/bin:$(PATH)

# One build directory serves the extension module, the program and the C++ tests.
INSTALL = pip install --quiet --no-build-isolation --no-deps --editable . -Cbuild-dir=$(BUILD)
SOURCES = $(shell git ls-files --cached --others --exclude-standard '*.cpp' '*.hpp')

.PHONY: demo test test-integrations test-pinned lint format bench develop promtool clean
.PRECIOUS: $(VENV)/.has-%

demo: $(VENV)/.has-demo
	$(INSTALL)
	stepscope demo $(ARGS)

test: develop
	ctest --test-dir $(BUILD) --output-on-failure --parallel $(JOBS)
	pytest --quiet --numprocesses $(JOBS) $(ARGS)

# The slower suites: test-NAME runs tests/NAME, with the dependency group of that name.
test-%: develop $(VENV)/.has-%
	pytest --quiet tests/$* $(ARGS)

# Frameworks whose pins conflict with ours run on conda-forge's small CPU build of an older torch.
# The Trainer's tests run there again, on transformers 4.55.
test-integrations: develop $(VENV)/.has-integrations test-pinned
	pytest --quiet tests/integrations $(ARGS)

test-pinned: $(PINNED)/.has-packages
	$(PINNED)/bin/pip install --quiet --no-deps . -Cbuild-dir=build/pinned-build
	PYTHONPATH=$(abspath $(PINNED))/torchao $(PINNED)/bin/pytest --quiet tests/pinned/test_torchtune.py
	$(PINNED)/bin/pytest --quiet tests/pinned/test_fms.py tests/integrations/test_trl.py \
	  $(addprefix tests/python/test_,compat.py lifecycle.py memory.py scanner.py time.py tokens.py)

test-trackers: promtool
promtool:
	scripts/get-promtool build/promtool

lint: $(VENV)/.has-lint develop
	clang-format --dry-run --Werror $(SOURCES)
	ruff format --check .
	ruff check .
	mypy
	scripts/tidy $(BUILD) $(JOBS)

format: $(VENV)/.has-lint
	clang-format -i $(SOURCES)
	ruff check --fix-only --quiet .
	ruff format .

bench: $(VENV)/.has-demo
	$(INSTALL)
	python benchmarks/log_speed.py
	python benchmarks/trainer_overhead.py

develop: $(VENV)/.has-test
	scripts/get-googletest build/googletest
	$(INSTALL) -Ccmake.define.STEPSCOPE_BUILD_TESTS=ON -Ccmake.define.STEPSCOPE_WARNINGS_AS_ERRORS=ON

clean:
	rm -rf build $(VENV)

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet 'pip>=25.1'

$(VENV)/.has-%: pyproject.toml constraints.txt | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --constraint constraints.txt --group $*
	touch $@

$(PINNED)/.has-packages: tests/pinned/requirements.txt
	@command -v micromamba >/dev/null || { echo "this target needs micromamba on the PATH"; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(PINNED)) --channel conda-forge \
	  python=3.11 pip pytorch-cpu=2.8 'torchvision=0.23=cpu*' 'numpy<2.2'
	$(PINNED)/bin/pip install --quiet --requirement $<
	# torchtune needs this torchao, and peft refuses to run beside it.
	$(PINNED)/bin/pip install --quiet --upgrade --no-deps --target $(PINNED)/torchao torchao==0.10.0
	touch $@
