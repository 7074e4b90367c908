PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup
PEERS := ormas-monitor==0.2.3 torch-audit==0.3.0 torchmortem==0.1.1 click
WILD ?= $(or $(TMPDIR),/tmp)/nndebug-wild
ROUNDS ?= $(patsubst wild/round_%/requirements.txt,%,$(wildcard wild/round_*/requirements.txt))

.PHONY: demo test test-all lint bench scorecard snapshot wild

demo: $(VENV)/.demo
	$(BIN)/nndebug demo

test: lint
	$(PYTEST) -m "not slow"

test-all: lint $(VENV)/.test-all
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

scorecard: $(VENV)/.test
	$(BIN)/python -m scorecard --seeds 0 1

snapshot: $(VENV)/.test
	$(BIN)/python -m scorecard.snapshot > scorecard/snapshot.txt
	git diff --exit-code scorecard/snapshot.txt

# Every round runs, also after one that fails.
wild: $(ROUNDS:%=$(WILD)/round_%/.installed)
	status=0; for n in $(ROUNDS); do \
		WILD=$(WILD) $(WILD)/round_$$n/venv/bin/python -m wild --round $$n $(OPTIONS) || status=1; \
	done; exit $$status

$(WILD)/round_%/.installed: wild/round_%/requirements.txt constraints.txt pyproject.toml
	$(PYTHON) -m venv $(@D)/venv
	$(@D)/venv/bin/python -m pip install --quiet --constraint constraints.txt \
		torch --requirement $< --editable .
	touch $@

# Without the MALLOC settings, page faults from a shrinking heap drown the differences.
bench: export MALLOC_TRIM_THRESHOLD_ = 4000000000
bench: export MALLOC_MMAP_THRESHOLD_ = 4000000000
bench: export OMP_NUM_THREADS = 1
# An installed package has its bytecode cached.
bench: export PYTHONDONTWRITEBYTECODE =
bench: $(VENV)/peers
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks.overhead
	$(BIN)/python -m benchmarks.loops
	$(BIN)/python -m benchmarks.gpu
	env -u MALLOC_TRIM_THRESHOLD_ -u MALLOC_MMAP_THRESHOLD_ $(BIN)/python -m benchmarks.fixed_costs
	env -u MALLOC_TRIM_THRESHOLD_ -u MALLOC_MMAP_THRESHOLD_ $(BIN)/python -m benchmarks.large_inputs
	env -u MALLOC_TRIM_THRESHOLD_ -u MALLOC_MMAP_THRESHOLD_ $(BIN)/python benchmarks/diff_speed.py

# In a folder of their own, so that neither the tests nor the package can come to depend on them.
$(VENV)/peers: $(VENV)/.test
	$(INSTALL) --upgrade --no-deps --target $@ $(PEERS)
	touch $@

# torch goes in first because DeepSpeed's build looks for it.
$(VENV)/.torch: constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) torch
	touch $@

$(VENV)/.demo $(VENV)/.test $(VENV)/.test-all: $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable ".[$*]"
	touch $@
