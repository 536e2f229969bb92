PYTHON ?= python3
# The tested release. Override it as in: make demo TORCH='torch --index-url URL'
TORCH ?= torch==2.13.0
BIN := .venv/bin

.PHONY: demo recipe test test-gpu lint bench figures

demo: .venv/installed
	$(BIN)/python dpo.py --learning-rate 5e-5 --nll-weight 1 --epochs 2 --save-every 0

recipe: .venv/installed
	$(BIN)/python examples/recipe.py

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadgroup

test-gpu: .venv/installed-dev
	PLAINRLHF_TEST_GPU=1 $(BIN)/pytest -q tests/test_gpu.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# docs/benchmarks.md says where the two files come from.
bench: .venv/installed-dev .venv-trl-1.12/installed
	$(BIN)/python benchmarks/speed.py $(if $(PAIRS),--pairs $(PAIRS)) $(if $(PROMPTS),--prompts $(PROMPTS)) \
		--ppo-peer .venv-trl-1.12/bin/python $(FLAGS)

figures: .venv/installed
	$(BIN)/python benchmarks/sentiment.py plot
	$(BIN)/python examples/recipe.py --output-dir runs/figures
	for stage in sft reward dpo; do cp runs/figures/$$stage/curves.png docs/figures/$$stage.png; done
	cp runs/figures/results.png docs/figures/recipe.png

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

# The last TRL with PPO. If it cannot be installed, ppo.py is timed alone.
.venv-trl-1.12/installed:
	$(PYTHON) -m venv $(@D)
	-$(@D)/bin/pip install -q $(TORCH) && $(@D)/bin/pip install -q trl==1.12.0 && touch $@
