PYTHON ?= python3
# TORCH=cpu, or a build such as cu126 or rocm7.1, overrides the one that set-up would pick.
BOOTSTRAP = $(PYTHON) scripts/bootstrap.py --venv .venv --extras lab,dev $(if $(TORCH),--torch $(TORCH))
FIRST_NOTEBOOK = notebooks/01_first_fine_tune.ipynb
# Kernels and child processes must find this environment first.
RUN = PATH="$(CURDIR)/.venv/bin:$$PATH"

.PHONY: setup demo lab notebooks colab quick test test-all test-further test-gpu test-liger lint bench llama-factory unsloth

setup:
	$(BOOTSTRAP)

demo: setup
	$(RUN) python scripts/run_notebook.py $(FIRST_NOTEBOOK)

# The server's root is the checkout, so that links into docs/ work. The settings open Markdown rendered.
lab: setup
	$(RUN) jupyter lab $(FIRST_NOTEBOOK) --ServerApp.root_dir="$(CURDIR)" --LabApp.app_settings_dir="$(CURDIR)/scripts/lab" \
		$(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

# Run the notebooks with real models, and keep their outputs in them.
# ONLY="1 8" takes single ones. JOBS=2 runs two side by side, with one thread each.
JOBS ?= 1
notebooks: setup
	printf '%s\n' $(patsubst %,notebooks/*%_*.ipynb,$(or $(ONLY),[0-9])) \
		| $(RUN) $(if $(filter-out 1,$(JOBS)),OMP_NUM_THREADS=1) xargs -n 1 -P $(JOBS) python scripts/run_notebook.py --save

# Notebooks to upload to Colab, in ./colab. This installs nothing. ARGS="--source wheel" puts the toolkit inside them.
colab:
	$(PYTHON) -m nbtoolkit notebooks colab --overwrite $(ARGS)

# For work in progress: no browser, notebooks, installs, downloads or launched processes.
quick: setup
	$(RUN) OMP_NUM_THREADS=1 pytest -q -n auto --maxprocesses 4 --dist loadfile -m "not hub and not slow and not further" \
		--ignore tests/browser --ignore tests/platforms $(ARGS)

# The notebooks run from copies, so that they train and find no earlier run. They take longest, so they go first.
MARKS ?= not further
test: setup
	rm -rf build/notebooks && $(RUN) python -m tests.notebook_checks build/notebooks
	$(RUN) OMP_NUM_THREADS=1 pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		--nbval-lax --nbval-current-env -m "$(MARKS)" build/notebooks tests $(ARGS)

# The same, with the whole of each grid that `make test` samples, and with real models in all notebooks.
test-all:
	ALL_CASES=1 $(MAKE) test MARKS=

# The slow, further instances of the kinds of check in `make test`.
# Beside them, the first notebook trains until it must beat the prompted base model.
test-further: setup
	rm -rf build/first-notebook && $(RUN) ALL_CASES=1 python -m tests.notebook_checks build/first-notebook
	$(RUN) OMP_NUM_THREADS=1 pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		--nbval-lax --nbval-current-env -k "further or 01_first_fine_tune.ipynb" build/first-notebook/01 tests $(ARGS)

# The `gpu` suite on two simulated cards of each kind. It needs g++ and torch's CPU build.
# The T4s run all of it. The A100s run the quick tests of what differs there: bf16, the attention kernels and the plan.
test-gpu: setup
	$(RUN) OMP_NUM_THREADS=1 SIMULATED_CARD=t4 pytest -n auto --maxprocesses 4 -m gpu $(ARGS)
	$(RUN) OMP_NUM_THREADS=1 SIMULATED_CARD=a100 pytest -n auto --maxprocesses 4 -m "gpu and not hub and not slow" \
		$(if $(ALL_CASES),tests,tests/hardware tests/planning tests/step tests/test_on_device.py tests/test_on_gpu.py) $(ARGS)

# Liger's kernels in Triton's interpreter. Triton takes 0.7 GB and changes what torch imports, so it stays apart.
test-liger: setup
	test -d build/liger || $(RUN) pip install -q --no-deps --target build/liger triton==3.7.1 liger-kernel==0.8.7
	$(RUN) OMP_NUM_THREADS=1 TRITON_INTERPRET=1 PYTHONPATH=build/liger pytest tests/step/test_liger.py $(ARGS)

lint: setup
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy

# make bench DATA=rows.jsonl. On a GPU, plain `make bench` and ARGS="--shape 8B" need no network once set up.
bench: setup
	$(RUN) python -m benchmarks.training_speed $(DATA) $(ARGS)

# A rival on a CPU. It needs torchvision and torchaudio, so it has a torch of its own.
llama-factory:
	$(PYTHON) -m venv .venv-llama-factory
	.venv-llama-factory/bin/pip install llamafactory==0.9.5 torch==2.9.1 torchvision==0.24.1 'torchaudio==2.9.*'

# A rival on a GPU. It pins releases of trl and transformers of its own.
unsloth:
	$(PYTHON) -m venv .venv-unsloth
	.venv-unsloth/bin/pip install unsloth
