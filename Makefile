PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
NODE_INSTALLED := tests/conformance/node_modules/.installed
CLIENTS_INSTALLED := tests/clients/node_modules/.installed
FRAMEWORKS_INSTALLED := .venv-frameworks/.installed
FASTMCP_INSTALLED := .venv-fastmcp/.installed

.PHONY: run test test-quick check bench features stalls catalogues faults sessions conformance clients install install-peers

run: install
	$(BIN)/callgate demo

test: install
	$(BIN)/pytest -n 3

test-quick: install
	$(BIN)/pytest -n 2 -m "not redis" $(addprefix tests/gateway/,core guards pipeline policy resilience runs)

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

conformance: install $(NODE_INSTALLED)
	CI=true $(BIN)/pytest tests/conformance

# Codex, Claude Code and Gemini CLI, against a scripted model, with no network but loopback. Linux only.
clients: install $(NODE_INSTALLED) $(CLIENTS_INSTALLED)
	unshare --map-root-user --net sh -c 'ip link set lo up && $(BIN)/pytest tests/clients/scenarios.py'

bench: install $(FASTMCP_INSTALLED)
	$(BIN)/python -m benchmarks.speed

features: install
	$(BIN)/python -m benchmarks.features

stalls: install
	$(BIN)/python -m benchmarks.stalls

# With DOCUMENTS=folder, also the OpenAPI documents of Stripe, Kubernetes and DigitalOcean.
catalogues: install
	$(BIN)/python -m benchmarks.catalogues $(if $(DOCUMENTS),--documents "$(DOCUMENTS)")

sessions: install
	$(BIN)/python -m benchmarks.sessions

faults: install
	$(BIN)/python -m benchmarks.faults

install: $(INSTALLED)

# Other people's programs that some tests talk to. Without them those tests skip.
install-peers: $(NODE_INSTALLED) $(FRAMEWORKS_INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Callgate needs Python 3.11 or later: make PYTHON=python3.11")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(NODE_INSTALLED): tests/conformance/package.json
	npm install --prefix tests/conformance --no-audit --no-fund
	touch $@

$(CLIENTS_INSTALLED): tests/clients/package.json
	npm install --prefix tests/clients --ignore-scripts --no-audit --no-fund
	touch $@

$(FRAMEWORKS_INSTALLED): tests/recipes/requirements.txt
	$(PYTHON) -m venv .venv-frameworks
	.venv-frameworks/bin/pip install --quiet --requirement $<
	touch $@

$(FASTMCP_INSTALLED): benchmarks/speed/requirements.txt
	$(PYTHON) -m venv .venv-fastmcp
	.venv-fastmcp/bin/pip install --quiet --requirement $<
	touch $@
