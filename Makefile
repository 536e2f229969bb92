PYTHON ?= python3
# The tested release. Override it as in: make demo TORCH='torch --index-url URL'
TORCH ?= torch==2.13.0
BIN := .venv/bin
NEWEST := .venv-newest
DEMO := runs/demo-$(shell date +%Y%m%d-%H%M%S)
DRAWN := runs/figures-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo recipe frontier test test-newest test-real test-vllm test-gpu lint bench bench-gpu figures figure-demo figure-answer-key figure-results figure-hacking figure-ppo figure-examples figure-recipe figure-frontier

demo: .venv/installed
	$(BIN)/python dpo.py --config examples/demo.toml --output-dir $(DEMO)
	$(BIN)/python compare.py --model HuggingFaceTB/SmolLM2-135M-Instruct $(DEMO) --dataset examples/demo_test.jsonl \
		--reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english --reward-label POSITIVE \
		--temperature 0 --max-new-tokens 32 --output-dir $(DEMO)/report

recipe: .venv/installed
	$(BIN)/python examples/recipe.py

# Ten minutes: make frontier FLAGS='--short --output-dir runs/frontier-short'
frontier: .venv/installed
	$(BIN)/python benchmarks/frontier.py $(FLAGS)

test: .venv/installed-dev
	PYTHONUTF8=1 $(BIN)/pytest -q -n 2 --dist loadgroup

# The suite on the newest release of every library, torch included. On Linux that is a CUDA build of several GB.
test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/pip install -q --upgrade uv
	sed 's/==[^ ]*//' requirements-dev.txt | $(NEWEST)/bin/uv pip install --python $(NEWEST) --upgrade --compile-bytecode -r -
	PYTHONUTF8=1 $(NEWEST)/bin/pytest -q -n 2 --dist loadgroup

# These download small trained models.
test-real: .venv/installed-dev
	PLAINRLHF_TEST_REAL=1 $(BIN)/pytest -q -rs tests/real

test-vllm: .venv/installed-dev .venv-vllm/installed
	PLAINRLHF_TEST_REAL=1 $(BIN)/pytest -q -rsP tests/real_vllm

test-gpu: .venv/installed-dev
	PLAINRLHF_TEST_GPU=1 PLAINRLHF_TEST_REAL=1 $(BIN)/pytest -q -rs tests/models/test_gpu.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd standalone && ../$(BIN)/mypy --config-file ../pyproject.toml .  # apart, since its modules have the root's names

# docs/benchmarks.md says where the two files come from.
# The standalone scripts alone: make bench FLAGS='--scripts reward dpo ppo --forms standalone'
bench: .venv/installed-dev .venv-trl-1.12/installed
	$(BIN)/python benchmarks/speed.py $(if $(PAIRS),--pairs $(PAIRS)) $(if $(PROMPTS),--prompts $(PROMPTS)) \
		--ppo-peer .venv-trl-1.12/bin/python $(FLAGS)

# One part: make bench-gpu FLAGS='--scripts dpo --sizes 0.5B'
bench-gpu: .venv/installed-dev .venv-trl-1.12/installed
	$(BIN)/python benchmarks/gpu.py $(if $(PAIRS),--pairs $(PAIRS)) --ppo-peer .venv-trl-1.12/bin/python $(FLAGS)

figures: figure-demo figure-answer-key figure-results figure-hacking figure-ppo figure-examples figure-recipe

figure-demo: demo
	$(BIN)/python examples/demo_picture.py $(DEMO)/report docs/figures/demo.png

figure-answer-key: .venv/installed
	$(BIN)/python examples/answer_key.py grpo.py --output-dir $(DRAWN)/key
	cp $(DRAWN)/key/answer_key.png docs/figures/answer_key.png
	$(BIN)/python examples/answer_key.py standalone/ppo.py --task length --output-dir $(DRAWN)/critic
	cp $(DRAWN)/critic/critic.png docs/figures/critic.png

figure-results: .venv/installed
	$(BIN)/python benchmarks/sums.py plot

figure-hacking: .venv/installed
	$(BIN)/python examples/reward_hacking.py --output-dir $(DRAWN)/hacking
	cp $(DRAWN)/hacking/hacking.png docs/figures/hacking.png

figure-ppo: .venv/installed
	$(BIN)/python ppo.py --model distilbert/distilgpt2 --reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english \
		--reward-label POSITIVE --max-new-tokens 24 --learning-rate 3e-5 --lr-schedule constant --kl-coef 0.2 --max-steps 48 \
		--gae-lambda 0.95 --save-every 0 --output-dir $(DRAWN)/hack
	cp $(DRAWN)/hack/curves.png docs/figures/ppo.png

figure-examples: .venv/installed
	$(BIN)/python kto.py --config examples/kto.toml --output-dir $(DRAWN)/kto
	$(BIN)/python distill.py --config examples/distill.toml --output-dir $(DRAWN)/distill
	$(BIN)/python agent.py --config examples/doors.toml --output-dir $(DRAWN)/agent
	for script in kto distill agent; do cp $(DRAWN)/$$script/curves.png docs/figures/$$script.png; done

# It needs the review prompts, in FLAGS as for frontier.
figure-frontier: .venv/installed
	$(BIN)/python benchmarks/frontier.py $(FLAGS) --output-dir $(DRAWN)/frontier
	cp $(DRAWN)/frontier/frontier.png docs/figures/
	cp $(DRAWN)/frontier/frontier.jsonl benchmarks/results/

figure-recipe: .venv/installed
	$(BIN)/python examples/recipe.py --output-dir $(DRAWN)
	for stage in sft reward dpo; do cp $(DRAWN)/$$stage/curves.png docs/figures/$$stage.png; done

# pip would compile every module of every library, which is slow. Python compiles the few that a run imports.
.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile $(TORCH)
	$(BIN)/pip install -q --no-compile -r requirements.txt math-verify
	touch $@

# The tests start many processes, which would each compile torch anew where PYTHONDONTWRITEBYTECODE is set.
# A library may hold files for another version of Python, which fail to compile and are never imported.
.venv/installed-dev: requirements-dev.txt .venv/installed
	$(BIN)/pip install -q -r requirements-dev.txt
	$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

.venv-vllm/installed:
	tests/real_vllm/install.sh $(@D) $(PYTHON) $(TORCH)

# The last TRL with PPO. If it cannot be installed, ppo.py is timed alone.
.venv-trl-1.12/installed:
	$(PYTHON) -m venv $(@D)
	-$(@D)/bin/pip install -q $(TORCH) && $(@D)/bin/pip install -q trl==1.12.0 peft && touch $@
