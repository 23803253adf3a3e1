PYTHON ?= python3
# Most of the slow tests only wait, for a lease or a restart.
TEST_WORKERS ?= 8

.PHONY: demo demo-web test lint bench

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo.py

demo-web: .venv-demo/ready
	.venv-demo/bin/python examples/demo_web.py $(ARGS)

# The tests start hundreds of processes, which would each compile the package where Python may not cache it.
test: .venv/ready
	.venv/bin/python -m compileall -q dramatiq_recurring
	.venv/bin/pytest -n $(TEST_WORKERS) --dist worksteal

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

bench: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks $(ARGS)

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --editable ".[otel,web]"
	touch $@

# Dependency groups need pip 25.1.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet "pip>=25.1"
	.venv/bin/pip install --quiet --editable ".[redis,postgres,otel,web]" --group test --group lint
	touch $@

.venv-bench/ready: pyproject.toml benchmarks/requirements.txt benchmarks/package.json
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install --quiet --editable ".[redis,postgres,otel,web]" --requirement benchmarks/requirements.txt
	if command -v npm >/dev/null; then npm install --silent --prefix benchmarks; fi
	touch $@
