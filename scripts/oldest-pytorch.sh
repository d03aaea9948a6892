#!/bin/bash
# Prints the requirement that names the oldest PyTorch that Weft takes, such as torch==2.11.*
set -euo pipefail
sed -n 's/^dependencies = \["torch>=\([0-9.]*\)".*/torch==\1.*/p' "$(dirname "$0")/../pyproject.toml" | grep .
