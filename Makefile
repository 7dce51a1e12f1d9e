PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test compat compat-newest compat-lowest lint verify campaign power fuzz simulate replay bench-channel bench-service bench-django

run: $(VENV)/.product
	@$(BIN)/sluicegate serve $(ARGS)

test: $(VENV)/.group-test
	$(BIN)/pytest $(PARALLEL) -m "not slow" $(ARGS)

# Prints each claim with the value observed.
verify: $(VENV)/.group-test
	$(BIN)/pytest verification -q --claims

lint: $(VENV)/.group-test $(VENV)/.group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.group-%: $(VENV)/.product
	$(BIN)/pip install --quiet --group $*
	@touch $@

bench-channel: $(VENV)/.group-bench-channel
	$(BIN)/python -m benchmarks.channel $(ARGS)

# The long fault campaign. For another set-up: make campaign ARGS="--setup postgres"
campaign: $(VENV)/.group-test
	$(BIN)/python -m verification.campaign $(ARGS)

# Nodes under simulated faults. make simulate ARGS="--seed 1 --seconds 60"
simulate: $(VENV)/.group-test
	@$(BIN)/python -m verification.simulation $(ARGS)

# 10,000 random handlers under parks and crashes. make replay ARGS="--seed 1 --programs 500"
replay: $(VENV)/.group-test
	@$(BIN)/python -m verification.replay $(ARGS)

# 200 power cuts. For the other store: make power ARGS="--store postgres"
power: $(VENV)/.group-test
	$(BIN)/python -m verification.power $(ARGS)

fuzz: $(VENV)/.group-test
	$(BIN)/python -m verification.fuzz $(ARGS)

bench-service: $(VENV)/.group-bench-service
	$(BIN)/python -m benchmarks.service $(ARGS)

# Tests often wait for a process or a disk, so there is one more worker than there are cores.
PARALLEL = --dist worksteal -n $(shell $(PYTHON) -c "import os; print(min(os.cpu_count() + 1, 8))")

# Compatibility. Each environment has its own Python and PostgreSQL, from conda-forge.
# Django's tests also start the machine's MariaDB: Debian's mariadb-server-core is enough.

NEWEST ?= .venv-newest
LOWEST ?= .venv-lowest

# These depend most on the versions of Python and PostgreSQL. The model is slow, so it checks only
# PostgreSQL here.
ON_NEWEST := -k "not (test_stores and sqlite)" \
	tests/kchannel/test_channel.py verification/model/test_stores.py \
	$(addprefix tests/sluicegate/, agents/test_durability.py django \
	execution/test_forks.py execution/test_shields.py \
	handlers/test_values.py handlers/test_declarations.py store/test_suite.py \
	store/test_staging.py around/test_greenlets.py test_service.py)
# These depend most on the versions of the libraries. The test that is left out compares our spans
# with names that only a later OpenTelemetry has.
ON_LOWEST := -k "not as_the_conventions_name_them" $(addprefix tests/sluicegate/, \
	agents/test_guide.py \
	api/test_access.py api/test_events.py api/test_neighbours.py api/test_routes.py \
	around/test_otel.py cli/test_commands.py cli/test_options.py django \
	handlers/test_cron.py store/test_addresses.py store/test_suite.py test_client.py \
	test_service.py)

# Django's tasks need a later Python than the service does.
bench-django: $(NEWEST)/.installed
	$(NEWEST)/bin/python -m benchmarks.django_enqueue $(ARGS)

compat: compat-newest compat-lowest

compat-newest: $(NEWEST)/.installed
	PATH="$(abspath $(NEWEST))/bin:$$PATH" pytest $(PARALLEL) -m slow $(ARGS)
	PATH="$(abspath $(NEWEST))/bin:$$PATH" pytest $(PARALLEL) -m "not slow" $(ON_NEWEST) $(ARGS)

compat-lowest: $(LOWEST)/.installed
	PATH="$(abspath $(LOWEST))/bin:$$PATH" pytest $(PARALLEL) -m "not slow" $(ON_LOWEST) $(ARGS)

define create
	@command -v micromamba >/dev/null || { echo "make compat needs micromamba on PATH, to install" \
		"other versions of Python and PostgreSQL. make test does not." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --override-channels -c conda-forge pip $1
endef

$(NEWEST)/.installed: pyproject.toml
	$(call create,python postgresql)
	$(@D)/bin/python -m pip install --quiet --editable . --group compat
	@touch $@

# Every `>=` in pyproject.toml becomes `==`. Python 3.12 is the lowest that Django's tasks take.
$(LOWEST)/.installed: pyproject.toml
	$(call create,python=3.12 postgresql=14)
	grep -oE '"[a-z0-9-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(@D)/lowest.txt
	$(@D)/bin/python -m pip install --quiet --editable . --group test-lowest --constraint $(@D)/lowest.txt
	@touch $@
