PYTHON ?= python3
PINNED = --quiet --constraint requirements/constraints.txt
# Each file stays in one process, so that its fixtures are made once. tests/conftest.py orders the files.
PARALLEL = --numprocesses 2 --dist loadfile --no-loadscope-reorder
FAST = -m 'not (ray or s3 or oracle or slow)'
# `datasets` comes with the tests, and datatrove and TRL with the oracle environment.
PEERS = .venv/installed-for-tests .cache/material/ready .venv-oracle/installed .cache/gigatoken/installed

.PHONY: demo test test-fast test-lowest lint bench bench-loader race wide bench-dedup bench-decon

demo: .venv/installed .cache/sample
	.venv/bin/shardsmith run --config configs/demo.yaml

test: .venv/installed-for-tests .cache/material/ready .venv-oracle/installed .cache/makers/installed
	.venv/bin/pytest $(PARALLEL) $(ARGS)

test-fast: .venv/installed-for-tests .cache/material/ready
	.venv/bin/pytest $(PARALLEL) $(FAST) $(ARGS)

# The Docker image has the pinned versions, so the test of its pins does not apply here.
test-lowest: .venv-lowest/installed .cache/material/ready
	.venv-lowest/bin/pytest $(PARALLEL) $(FAST) -k 'not image_installs' $(ARGS)

lint: .venv/installed-for-tests
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy

bench: $(PEERS)
	.venv/bin/python -m benchmarks "$(CORPUS)" $(ARGS)

race: $(PEERS)
	.venv/bin/python -m benchmarks "$(CORPUS)" --only race $(ARGS)

bench-dedup: .venv/installed .cache/material/ready .venv-oracle/installed .cache/dedup-peers/installed
	.venv/bin/python -m benchmarks.suites.duplicates "$(CORPUS)" $(ARGS)

bench-decon: .venv/installed .cache/material/ready .cache/decon-peer/installed
	.venv/bin/python -m benchmarks.suites.contamination "$(CORPUS)" "$(EVALS)" $(ARGS)

wide: .venv/installed .cache/material/ready
	.venv/bin/python -m benchmarks.suites.workloads "$(CORPUS)" $(ARGS)

bench-loader: .venv/installed-for-tests .cache/material/ready .cache/loaders/installed
	.venv/bin/python -m benchmarks.suites.loader "$(CORPUS)" $(ARGS)

.cache/sample: examples/make_sample.py | .venv/installed
	.venv/bin/python examples/make_sample.py $@
	touch $@

.venv/installed: pyproject.toml requirements/constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/pip install $(PINNED) --editable .
	touch $@

.venv/installed-for-tests: .venv/installed
	.venv/bin/pip install $(PINNED) --editable '.[test,test-stores,lint]'
	touch $@

.venv-lowest/installed: pyproject.toml requirements/lowest.txt
	$(PYTHON) -m venv --clear .venv-lowest
	.venv-lowest/bin/pip install --quiet --no-compile --requirement requirements/lowest.txt --editable .
	touch $@

# torch comes first and with its dependencies, because its CUDA build needs libraries that the list leaves out.
.venv-oracle/installed: requirements/oracle.txt
	$(PYTHON) -m venv .venv-oracle
	.venv-oracle/bin/pip install --quiet --constraint requirements/oracle.txt torch
	.venv-oracle/bin/pip install --quiet --no-deps --requirement requirements/oracle.txt
	touch $@

.cache/makers/installed: requirements/makers.txt | .venv-oracle/installed
	rm -rf .cache/makers
	.venv-oracle/bin/pip install --quiet --no-deps --no-compile --target .cache/makers --requirement $<
	touch $@

.cache/gigatoken/installed: requirements/peers.txt
	$(PYTHON) -m venv --clear .cache/gigatoken
	.cache/gigatoken/bin/pip install --quiet --requirement requirements/peers.txt
	touch $@

.cache/dedup-peers/installed: requirements/dedup-peers.txt
	$(PYTHON) -m venv --clear .cache/dedup-peers
	.cache/dedup-peers/bin/pip install --quiet --requirement requirements/dedup-peers.txt
	touch $@

.cache/loaders/installed: requirements/loaders.txt .venv-oracle/installed
	$(PYTHON) -m venv --clear .cache/loaders
	.cache/loaders/bin/pip install --quiet --no-deps --requirement requirements/loaders.txt
	realpath .venv-oracle/lib/python*/site-packages > "$$(echo .cache/loaders/lib/python*/site-packages)/oracle.pth"
	touch $@

# decon needs Python 3.12 or later. Give PYTHON=python3.12 if the default is older.
.cache/decon-peer/installed: requirements/decon-peer.txt
	$(PYTHON) -m venv --clear .cache/decon-peer
	.cache/decon-peer/bin/pip install --quiet --requirement requirements/decon-peer.txt
	touch $@

# transformers converts two of the tokenizers. It does that without torch, in an environment that is then removed.
.cache/material/ready: requirements/material.txt tests/support/material.py
	$(PYTHON) -m venv --clear .cache/converter
	.cache/converter/bin/pip install --quiet --no-compile --constraint requirements/oracle.txt \
		transformers protobuf sentencepiece tiktoken
	.cache/converter/bin/python -P tests/support/material.py requirements/material.txt .cache/material
	rm -r .cache/converter
	touch $@
