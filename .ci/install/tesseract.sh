#!/usr/bin/env bash
# Installs Debian's Tesseract, whose data for English the test of OCR needs.
set -euo pipefail

if ! command -v tesseract >/dev/null; then
    apt-get update -qq
    apt-get install -qq --no-install-recommends tesseract-ocr tesseract-ocr-eng
fi
