# Every target needs only python3 and make, and creates the environment that it runs in.
#   make test VENV=.venv-oldest TORCH=2.11 PYTHON=python3.14  another environment, PyTorch and Python
#   make test ARGS="-k quantize"                              arguments for pytest
#   make bench ARGS="fp8 --shape 16,4096,7168"                arguments for python -m torch_jit_ops bench

PYTHON ?= python3
VENV ?= .venv
TORCH ?=
ARGS ?=

RUN := $(VENV)/bin/python -m
READY := $(VENV)/.ready$(if $(TORCH),-torch-$(TORCH))

.PHONY: demo test lint bench env

demo: env
	$(RUN) examples.demo

test: env
	$(RUN) pytest --numprocesses auto --maxprocesses 12 $(ARGS)

lint: env
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) mypy examples

bench: env
	$(RUN) torch_jit_ops bench $(ARGS)

env: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	rm -f $(VENV)/.ready*
	$(RUN) pip install --editable '.[dev]' $(if $(TORCH),'torch==$(TORCH).*')
	touch $@
