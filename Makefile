PYTHON ?= python3
BIN := .venv/bin
UV := .uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt
DEMO := runs/demo
BIOME := npx --yes @biomejs/biome@2.6.13

.PHONY: install install-dev install-charmfeatures pins demo docs lint bench bench-quality bench-gpu
.PHONY: test test-browser test-science test-charmfeatures test-ranks test-cluster test-wheel

install: .venv/installed
install-dev: .venv/installed-dev
install-charmfeatures: .venv/installed-charmfeatures

# Run outside the clone, where pyenv would demand the version in .python-version.
$(UV):
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet --constraint constraints.txt uv

# uv finds the interpreter that .python-version names, or downloads it.
.venv/pyvenv.cfg: .python-version | $(UV)
	$(UV) venv --quiet --clear --seed .venv

.venv/installed: .venv/pyvenv.cfg pyproject.toml constraints.txt | $(UV)
	@echo "Installing into .venv (about 7 GB with CUDA's libraries)."
	$(INSTALL) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable '.[pretrained,optuna]' --group test --group lint
	touch $@

# Built from source: it needs a C++ compiler and the headers of libtiff and FFTW.
.venv/installed-charmfeatures: .venv/installed-dev
	$(INSTALL) --no-deps charmfeatures==1.3.1
	touch $@

# Pin the latest release of every dependency.
pins: | $(UV)
	$(UV) pip compile pyproject.toml --all-extras --group test --group lint --universal --upgrade \
	  --no-annotate --no-header --quiet --output-file constraints.txt

demo: install
	$(BIN)/python train.py data=sky_demo output_dir=$(DEMO)/model overwrite=true
	$(BIN)/python detect.py checkpoint=$(DEMO)/model output_dir=$(DEMO)/sky overwrite=true
	$(BIN)/python detect.py data=hst_demo output_dir=$(DEMO)/galaxies overwrite=true
	$(BIN)/python evaluate.py run=$(DEMO)/sky
	$(BIN)/python evaluate.py run=$(DEMO)/galaxies
	@echo "Sky report:    $(CURDIR)/$(DEMO)/sky/report.html"
	@echo "Galaxy report: $(CURDIR)/$(DEMO)/galaxies/report.html"

PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

test: install-dev
	$(PYTEST)

test-browser: install-dev
	$(PYTEST) -m browser

test-science: install-dev
	$(PYTEST) -m "science or slow"

test-charmfeatures: install-charmfeatures
	$(PYTEST) -m charmfeatures tests/models/charm

test-ranks: install-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m ranks tests/distributed tests/sweeps tests/training tests/models

test-cluster: install-dev
	$(BIN)/pytest -m cluster tests/distributed/slurm

test-wheel: install-dev
	$(BIN)/pytest -m wheel tests/test_wheel.py

docs: install
	$(BIN)/python docs/write_settings.py

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIOME) lint --error-on-warnings

# One thread each, so that every ratio is per core.
BENCHMARKS ?= sampling preparation network descriptors neighbors dbscan_grid galaxies mosaic sweep review
bench: install-charmfeatures
	for name in $(BENCHMARKS); do \
	  OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.$$name || exit; \
	done

bench-quality: install-dev
	$(BIN)/python -m benchmarks.quality_sky
	$(BIN)/python -m benchmarks.quality_galaxies
	$(BIN)/python -m benchmarks.quality_learning

bench-gpu: install-dev
	$(BIN)/pytest -m gpu
	$(BIN)/python -m benchmarks.gpu
