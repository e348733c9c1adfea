#!/usr/bin/env bash
# Installs Gemini CLI, the smallest real agent that speaks ACP, for tests/interop/agents/test_as_leaf.py.
# With the argument claude, codex or opencode, it installs that agent instead, which CI leaves out.
set -euo pipefail

node=22.22.3
mkdir -p .cache/acp-agents .cache/bin
target=$(cd .cache/acp-agents && pwd -P)

# This takes turns with agents.sh, so it may come first.
node_folder="$(cd .cache && pwd -P)/agents/node"
if [ ! -e "$node_folder/installed-$node" ]; then
    rm -rf "$node_folder"
    micromamba create --yes --quiet --prefix "$node_folder" --channel conda-forge "nodejs=$node"
    touch "$node_folder/installed-$node"
fi

# The wrapper is acp-NAME, so that a test can never start a developer's own program.
install() {
    local name=$1 program=$2 package=$3 version=$4
    local folder="$target/$name"
    if [ ! -e "$folder/installed-$version" ]; then
        rm -rf "$folder"
        mkdir -p "$folder"
        PATH="$node_folder/bin:$PATH" npm install --prefix "$folder" --no-package-lock --no-audit --no-fund \
            --loglevel error "$package@$version"
        touch "$folder/installed-$version"
    fi
    printf '#!/bin/sh\nPATH="%s:$PATH" exec "%s" "$@"\n' "$node_folder/bin" "$folder/node_modules/.bin/$program" \
        >".cache/bin/acp-$name"
    chmod +x ".cache/bin/acp-$name"
}

case "${1:-gemini}" in
    gemini) install gemini gemini @google/gemini-cli 0.72.0 ;;
    claude) install claude claude-agent-acp @agentclientprotocol/claude-agent-acp 0.101.0 ;;
    codex) install codex codex-acp @agentclientprotocol/codex-acp 2.13.0 ;;
    opencode) install opencode opencode opencode-ai 1.19.5 ;;
    *) echo "Choose gemini, claude, codex or opencode." >&2 && exit 2 ;;
esac
