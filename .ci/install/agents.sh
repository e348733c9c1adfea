#!/usr/bin/env bash
# Installs Claude Code and Codex, for tests/interop/agents/. With `all`, also Gemini CLI and OpenCode, which CI leaves out.
set -euo pipefail

node=22.22.3
mkdir -p .cache/agents .cache/bin
target=$(cd .cache/agents && pwd -P)

if [ ! -e "$target/node/installed-$node" ]; then
    rm -rf "$target/node"
    micromamba create --yes --quiet --prefix "$target/node" --channel conda-forge "nodejs=$node"
    touch "$target/node/installed-$node"
fi

# The wrapper is pinned-NAME, so that a test can never start a developer's own program, nor a developer ours.
install() {
    local name=$1 package=$2 version=$3
    local folder="$target/$name"
    if [ ! -e "$folder/installed-$version" ]; then
        rm -rf "$folder"
        mkdir -p "$folder"
        PATH="$target/node/bin:$PATH" npm install --prefix "$folder" --no-package-lock --no-audit --no-fund \
            --loglevel error "$package@$version"
        touch "$folder/installed-$version"
    fi
    printf '#!/bin/sh\nPATH="%s:$PATH" exec "%s" "$@"\n' "$target/node/bin" "$folder/node_modules/.bin/$name" \
        >".cache/bin/pinned-$name"
    chmod +x ".cache/bin/pinned-$name"
}

install claude @anthropic-ai/claude-code 2.1.358
install codex @openai/codex 0.177.3
if [ "${1:-}" = all ]; then
    install gemini @google/gemini-cli 0.72.0
    install opencode opencode-ai 1.19.5
fi
