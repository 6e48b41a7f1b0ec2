# Settings are given as variables: make run PROVIDER=udp FABCI_OUT=report
# ARGS holds more flags for run-fabtests.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INV := $(BIN)/inv
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt

.PHONY: run build matrix run-rdma matrix-rdma ec2 ec2-up ec2-test ec2-down doctor cleanup setup
.PHONY: lint bench test test-and-lint fast-tests test-full

run: setup
	$(INV) new-report run-fabtests $(ARGS)

build: setup
	$(INV) build

matrix: setup
	$(INV) new-report
	$(BIN)/nox -- $(ARGS); status=$$?; $(INV) summarize exit-status && exit $$status

# Starts two hosts with Soft-RoCE devices, which are removed however the rest of the line ends.
# LAB holds more flags for lab.up.
# setsid keeps a second Ctrl-C from lab.down.
RDMA_LAB = trap 'status=$$?; trap "" INT QUIT TERM HUP PIPE; \
	    setsid --wait $(INV) lab.down --name make-$$$$ && exit $$status; exit 65' EXIT; \
	trap 'exit 130' INT QUIT; trap 'exit 143' TERM HUP PIPE; \
	lab=$$($(INV) lab.up --rdma --name make-$$$$ $(LAB)) && eval "$$lab"
# A recipe that names $(MAKE) itself would run even with `make -n`.
IN_RDMA_LAB = $(RDMA_LAB) && $(MAKE) --no-print-directory -o setup

run-rdma: packages-rdma $(VENV)/.run
	@$(IN_RDMA_LAB) run PROVIDER=$(or $(PROVIDER),verbs)

matrix-rdma: packages-rdma $(VENV)/.run
	@export FABCI_MATRIX_PROVIDERS=$${FABCI_MATRIX_PROVIDERS:-verbs,verbs-rxm,verbs-rxd}; \
	$(IN_RDMA_LAB) matrix

# The trap runs however the recipes end, and hands their exit code on.
ec2: setup
	began=$$(date +%s.%N); trap '$(INV) on-exit --status $$? --made-after $$began; exit $$?' EXIT; \
	trap 'exit 130' INT; trap 'exit 143' TERM HUP; \
	$(MAKE) -o setup ec2-up ec2-test

ec2-up: setup
	$(INV) new-report create-instance
	$(INV) test-ssh --timeout 30m
	$(INV) ec2.install

ec2-test: setup
	FABCI_EC2_FLEET="$${FABCI_OUT:-fabci-out}" $(INV) run-fabtests $(ARGS)

ec2-down: $(VENV)/.run
	$(INV) on-exit

doctor: $(VENV)/.run
	$(INV) doctor

cleanup: $(VENV)/.run
	$(INV) cleanup

setup: packages-run $(VENV)/.run

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# apt runs beside pip, and then lint beside the tests.
test: packages-venv
	@$(MAKE) --no-print-directory --jobs 2 --keep-going IN_PARALLEL=1 test-and-lint

test-and-lint: fast-tests lint

fast-tests: packages-test $(VENV)/.test
	$(BIN)/python -m compileall -q ci
	$(PYTEST) --part fast -n 3

# The tests that `make test` leaves out. PART names one or more of the parts in tests/parts.py.
test-full: packages-full $(VENV)/.test
	@failed=; for part in $(or $(PART),$$($(BIN)/python -m tests.parts)); do \
	    echo "== make test-full PART=$$part"; \
	    $(PYTEST) --part $$part -n 2 || { [ $$? = 2 ] && exit 2; failed="$$failed $$part"; }; \
	done; [ -z "$$failed" ] || { echo "These parts failed:$$failed"; exit 1; }

bench: packages-full $(VENV)/.test
	$(BIN)/python -m tests.benchmarks $(ARGS)

# The order of prerequisites matters: packages come before the virtual environment.
ifndef IN_PARALLEL
.NOTPARALLEL:
endif

packages-%:
	@PYTHONPATH=ci $(PYTHON) -B -m fabci.execution.machine.packages $*

$(BIN)/pip: | packages-venv
	$(PYTHON) -m venv $(VENV)

# Invoke stops Python from caching byte code, so it is compiled here.
$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) hatchling editables
	$(PIP) --no-build-isolation -e .
	$(BIN)/python -m compileall -q ci
	touch $@

# EasyBuild has no wheels, and a new environment's setuptools is too old to make them, or missing.
$(VENV)/.test: $(VENV)/.run
	$(PIP) setuptools
	$(PIP) --no-build-isolation -e '.[test]'
	touch $@
