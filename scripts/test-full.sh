#!/bin/bash
# The stages of `make test-full`.
# usage: test-full.sh [STAGE...]    Without names it resumes: it runs those that have not passed on these very files.
set -euo pipefail
cd "$(dirname "$0")/.."
export WEFT_TEST_FULL=1
tests=build/dev/tests/cpp
stages=(engine python every-kernel cuda-emulated gpu-check caches oclgrind rusticl sanitized threaded emulated install cpp-install macos examples)

run_stage() {
  case $1 in
    engine)
      scripts/run-shards.sh $tests/weft_tests --gtest_brief=1
      $tests/weft_api_tests --gtest_brief=1
      WEFT_DEVICES=opencl,cpu $tests/weft_api_tests --gtest_brief=1 --gtest_filter='*EveryDevice*'
      ;;
    python) .venv/bin/python -m pytest -q ;;
    every-kernel | cuda-emulated) make "test-$1" ;;
    gpu-check) make gpu-check ARGS=--emulator ;;
    caches)
      for sizes in "32 256 2048" "128 2048 32768"; do
        WEFT_TEST_CACHES=$sizes env -u WEFT_TEST_FULL scripts/run-shards.sh $tests/weft_tests --gtest_brief=1
      done
      ;;
    oclgrind | rusticl) "scripts/test-$1.sh" $tests/weft_tests ;;
    sanitized | threaded | emulated) scripts/test-engine-full.sh "$1" ;;
    install | cpp-install) "scripts/test-$1.sh" ;;
    macos) make cross-macos ;;
    examples) build/dev/examples/weft_example_fashion_mnist ;;
  esac
}

read -ra asked <<<"$(echo "${*,,}" | tr , ' ')"
for stage in "${asked[@]}"; do
  if [[ " ${stages[*]} " != *" $stage "* ]]; then
    echo "got the stage '$stage', expected some of: ${stages[*]}" >&2
    exit 2
  fi
done

state=$(git ls-files -z --cached --others --exclude-standard | sort -z | { xargs -0 sha256sum 2>&1 || true; } | sha256sum)
mkdir -p build/test-full
for stage in ${asked[*]:-${stages[*]}}; do
  record=build/test-full/$stage
  if [ ${#asked[@]} = 0 ] && [ "$(cat "$record" 2>/dev/null)" = "$state" ]; then
    echo "== $stage: passed before"
    continue
  fi
  echo "== $stage"
  rm -f "$record"
  start=$SECONDS
  run_stage "$stage"
  echo "$state" >"$record"
  echo "== $stage: passed in $((SECONDS - start)) s"
done
