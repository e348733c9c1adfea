#!/usr/bin/env bash
# Installs the MLflow server that tests/interop/test_mlflow.py sends traces to.
set -euo pipefail

version=3.18.2
target="$PWD/.cache/mlflow"
stamp="$target/installed-$version"

if [ ! -e "$stamp" ]; then
    mkdir -p "$target"
    uv venv --quiet --allow-existing "$target/venv"
    uv pip install --quiet --python "$target/venv/bin/python" "mlflow==$version"
    touch "$stamp"
fi

mkdir -p .cache/bin
ln -sf "$target/venv/bin/mlflow" .cache/bin/
