# make demo [DATA=path/to/data.zip] [ARGS=...]   train a graph network, or with ARGS=recommend a rating model
# make quick                                     the checks to run while editing, in two minutes
# make test [ARGS=...]                           GoogleTest and pytest; ARGS are pytest's
# make test-SETUP [ARGS=...]                     pytest on one of SETUPS below
# make test-as-cuda                              timm, Lightning, Accelerate and transformers, with as_cuda() and embeddings
# make sweep                                     all of PyTorch's op_db and module_db on the device
# make bench [ARGS=...]                          every benchmark; ARGS are the hash table's
#            [FBGEMM_PYTHON=path/to/python]      a Python with FBGEMM and TorchRec, the peers
#            [DGL_PYTHON=... PYG_LIB_PYTHON=...] the same for the sampler's peers
#            [RELEASED_PYTHON=...]               a Python with an earlier Pinion, for the training steps
# make conformance DRIVER=NAME_OR_PATH           check a driver; needs no PyTorch
# make gpu-check [GTEST=path] [ARGS=STEP...]     build, measure and test on a GPU, offline
# make release-check [ARGS=STEP...]              the ways to install, and the oldest and newest PyTorch
# make lint, make format                         ruff, mypy, clang-format, clang-tidy
# make sanitize                                  the LibTorch-free tests under sanitizers
#
# The two checks install nothing here, and use python3 unless told otherwise. Each other
# target installs what it needs into .venv. With PYTHON=path/to/python it installs into that
# Python instead, and builds against the PyTorch that is there.

ifeq ($(origin PYTHON),command line)
  ENVIRONMENT :=
  BUILD := build/python-$(firstword $(shell $(PYTHON) -c 'import sys; print(sys.prefix)' | cksum))
else
  PYTHON := .venv/bin/python
  ENVIRONMENT := $(PYTHON)
  BUILD := build/venv
endif

JOBS ?= $(shell nproc)
WERROR ?= OFF
# With ON, a test fails if a package, program or driver that it needs is missing.
REQUIRE_ALL ?= OFF
CUDA ?= AUTO
OPENCL ?= AUTO
DRIVER ?= host
# The longest first.
SETUPS := unregistered host opencl sim bare-sim cuda-stand-in

# Goals that are named together share one installation and one build.
GOALS := $(or $(MAKECMDGOALS),demo)
TESTING := $(filter quick test test-% ctest sweep sweep-%,$(GOALS))
LINTING := $(filter quick lint lint-%,$(GOALS))
BENCHING := $(filter bench,$(GOALS))
EXTRAS := $(if $(TESTING),test) $(if $(LINTING),lint) $(BENCHING) \
	$(if $(filter test-as-cuda,$(GOALS)),libraries)

# Checks run side by side, and each prints when it ends. Lines that start with + print as they go.
ifeq ($(filter-out $(TESTING) $(LINTING) sanitize,$(GOALS)),)
  # clang-tidy gives way to the others, so it is not counted.
  MAKEFLAGS += --jobs=$(shell expr $(JOBS) + $(words $(filter lint,$(GOALS)))) --output-sync=target
else
  .NOTPARALLEL:
endif

# pip compiles no bytecode here, as most of PyTorch is never imported. Python caches what is used.
unexport PYTHONDONTWRITEBYTECODE

# Runs a program that pip has installed, or else one from PATH.
RUN = MAKEFLAGS= PATH="$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("scripts"))'):$$PATH"
PIP = $(RUN) $(PYTHON) -m pip install --no-compile --disable-pip-version-check
BARE_PYTHON = $(if $(ENVIRONMENT),python3,$(PYTHON))
# Idle OpenMP threads would spin on the cores of the run beside them.
PYTEST = $(RUN) PINION_BUILD_DIR=$(BUILD) OMP_WAIT_POLICY=passive $(PYTHON) -m pytest \
	-o cache_dir=$(BUILD)/pytest/$@ $(if $(filter ON,$(REQUIRE_ALL)),--require-all)
CTEST = $(RUN) ctest --output-on-failure --no-tests=error
SOURCES = $(shell find allocator backend benchmarks examples ops python_ext tests \
	-name '*.c' -o -name '*.cpp' -o -name '*.h' -o -name '*.hpp')
# $(call requirements,NAME) is that list of pyproject.toml's.
requirements = $(shell sed -n 's/^$(1) = \[\(.*\)\]$$/\1/p' pyproject.toml | tr -d ,)

TESTS := $(SETUPS:%=test-%)
QUICK := quick-unregistered quick-sim
SWEEPS := sweep-host sweep-sim sweep-opencl
SANITIZERS := sanitize-address sanitize-thread
.PHONY: demo quick $(QUICK) test test-as-cuda ctest $(TESTS) sweep $(SWEEPS) bench gpu-check release-check conformance \
	lint lint-python lint-cpp format sanitize $(SANITIZERS) package tools cmake clean

demo: package
	$(PYTHON) -m torch_pinion demo $(if $(DATA),--data "$(DATA)") $(ARGS)

quick: $(QUICK) lint-python
	@$(RUN) clang-format --dry-run --Werror $(SOURCES)

$(QUICK): quick-%: package
	$(PYTEST) -q tests/python --setup $* --quick $(ARGS)

test: $(TESTS) ctest $(SWEEPS)

$(TESTS): test-%: package
	$(PYTEST) tests/python --setup $* $(ARGS)

test-as-cuda: package
	$(PYTEST) tests/python/test_as_cuda.py --setup unregistered --libraries $(ARGS)
	$(PYTEST) tests/python/test_embedding_trainers.py tests/python/test_sharded_recipes.py \
		--setup unregistered --libraries $(ARGS)
	$(PYTEST) tests/python/test_models.py --setup host --libraries $(ARGS)
	$(PYTEST) tests/python/test_models.py --setup sim --libraries $(ARGS)
	$(PYTEST) tests/python/test_opencl_models.py --setup opencl --libraries $(ARGS)

ctest: package
	$(CTEST) --test-dir $(BUILD) --timeout 300

# `make test` takes a sample. The tensors are too small to gain from threads.
sweep: $(SWEEPS)

$(SWEEPS): sweep-%: package
	OMP_NUM_THREADS=1 $(PYTEST) -q tests/python/sweep --setup $* \
		$(if $(filter sweep sweep-%,$(GOALS)),--full $(ARGS))

bench: package
	$(PYTHON) benchmarks/hash_table.py --peers $(BUILD)/lib/libpinion_bench_peers.so $(ARGS)
	for name in embedding serving sharded_embedding; do \
		$(PYTHON) benchmarks/$$name.py \
			$(if $(FBGEMM_PYTHON),--fbgemm-python "$(FBGEMM_PYTHON)") || exit; \
	done
	$(PYTHON) benchmarks/graphs.py $(if $(DGL_PYTHON),--dgl-python "$(DGL_PYTHON)") \
		$(if $(PYG_LIB_PYTHON),--pyg-lib-python "$(PYG_LIB_PYTHON)")
	$(PYTHON) benchmarks/graph_options.py
	$(PYTHON) benchmarks/opencl.py --peers $(BUILD)/lib/libpinion_bench_opencl_peers.so
	$(PYTHON) benchmarks/steps.py $(if $(RELEASED_PYTHON),--released-python "$(RELEASED_PYTHON)")
	for name in publishing hash_tensor device feeding sharding races as_cuda; do \
		$(PYTHON) benchmarks/$$name.py || exit; \
	done
	$(BUILD)/bin/pinion_bench_allocator

gpu-check:
	$(BARE_PYTHON) tests/gpu_check.py $(if $(GTEST),--googletest "$(GTEST)") $(ARGS)

release-check:
	$(BARE_PYTHON) tests/release_check.py $(ARGS)

lint: lint-python lint-cpp

lint-python: package
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	cp $(BUILD)/python_ext/_C.pyi python_ext/torch_pinion/
	$(PYTHON) -m mypy

lint-cpp: package
	@$(RUN) clang-format --dry-run --Werror $(SOURCES)
	$(RUN) $(PYTHON) cmake/tidy.py $(BUILD) --jobs $(JOBS)

format:
	$(PYTHON) -m ruff check --fix-only
	$(PYTHON) -m ruff format
	@$(RUN) clang-format -i $(SOURCES)

# $(call build_without_torch,FOLDER,OPTIONS)
build_without_torch = \
	$(RUN) cmake -S . -B $(1) -G Ninja --log-level=WARNING -DPINION_WITH_TORCH=OFF \
		-DPINION_BUILD_TESTS=ON $(2) && \
	$(RUN) cmake --build $(1) --parallel $(JOBS)

conformance: cmake
	$(call build_without_torch,build/core,-DPINION_WITH_SERVING=OFF) --target pinion-conformance
	build/core/bin/pinion-conformance --driver "$(DRIVER)" $(ARGS)

sanitize: $(SANITIZERS)

$(SANITIZERS): sanitize-%: cmake
	$(call build_without_torch,build/$@,-DPINION_SANITIZE=$(*:address=address,undefined))
	ASAN_OPTIONS=allocator_may_return_null=1 TSAN_OPTIONS=allocator_may_return_null=1 \
		$(CTEST) --test-dir build/$@ --timeout 600 --parallel $(JOBS)

package: tools
	+@echo "Building Pinion in $(BUILD) (about 4 minutes on two cores, and more with the tests)"
	+@CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) NINJA_STATUS='[%f/%t, %e s] ' \
		$(PIP) --verbose --no-build-isolation --no-deps --editable . \
		--config-settings=build-dir=$(BUILD) \
		--config-settings=cmake.define.CMAKE_INSTALL_MESSAGE=NEVER \
		--config-settings=cmake.define.PINION_WERROR=$(WERROR) \
		--config-settings=cmake.define.PINION_WITH_CUDA=$(CUDA) \
		--config-settings=cmake.define.PINION_WITH_OPENCL=$(OPENCL) \
		--config-settings=cmake.define.PINION_BUILD_TESTS=$(if $(TESTING)$(LINTING),ON,OFF) \
		--config-settings=cmake.define.PINION_BUILD_BENCHMARKS=$(if $(strip $(EXTRAS)),ON,OFF)

tools: cmake
	+@echo "Checking the build tools and PyTorch (the first time, they take about 6 GB of disk)"
	+@$(PIP) --quiet $(foreach list,requires others $(EXTRAS),$(call requirements,$(list)))

cmake: $(ENVIRONMENT)
	@$(PIP) --quiet 'cmake>=3.26' ninja

.venv/bin/python:
	python3 -m venv .venv || { rm -rf .venv; exit 1; }

clean:
	rm -rf build
