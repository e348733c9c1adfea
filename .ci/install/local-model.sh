#!/usr/bin/env bash
# Installs llama.cpp and SmolLM2-135M-Instruct, as `smollm2-server`, for tests/interop/test_local_model.py.
set -euo pipefail

llama_version=9222
target="$PWD/.cache/local-model"
stamp="$target/installed-$llama_version"

mkdir -p "$target" .cache/bin
if [ ! -e "$stamp" ]; then
    rm -rf "$target/llama"
    micromamba create --yes --quiet --prefix "$target/llama" --channel conda-forge "llama.cpp=$llama_version=cpu*"
    touch "$stamp"
fi
if [ ! -e "$target/smollm2.gguf" ]; then
    HF_HUB_DISABLE_TELEMETRY=1 uv run --quiet --no-project --isolated \
        --with gguf==0.19.0 --with huggingface-hub==2.8.0 --with numpy==2.4.6 --with safetensors==0.8.0 \
        python tests/interop/local_model/to_gguf.py "$target/smollm2.part"
    mv "$target/smollm2.part" "$target/smollm2.gguf"
fi

# The model's own chat template silently drops tools.
cat >.cache/bin/smollm2-server <<EOF
#!/bin/sh
exec "$target/llama/bin/llama-server" --model "$target/smollm2.gguf" --alias smollm2 --offline --no-ui \\
    --jinja --chat-template-file "$PWD/tests/interop/local_model/tools.jinja" "\$@"
EOF
chmod +x .cache/bin/smollm2-server
