#!/bin/bash
# Configures the one build folder that the package and the C++ tests share.
# usage: configure.sh FOLDER [TARGET...]    Without targets, the folder keeps those it has.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$1
shift
targets=$(IFS=';' && echo "$*")

has() { grep -qsx "$1" "$folder/CMakeCache.txt"; }
if [ -f "$folder/build.ninja" ] && has 'WEFT_PYTHON:BOOL=ON' && has 'WEFT_TESTS:BOOL=ON' &&
  has "WEFT_TARGETS:STRING=${targets:-.*}"; then
  exit 0
fi
cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DWEFT_PYTHON=ON -DWEFT_TESTS=ON \
  -DPython_EXECUTABLE="$PWD/.venv/bin/python" ${targets:+"-DWEFT_TARGETS=$targets"}
