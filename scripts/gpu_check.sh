#!/usr/bin/env bash
# Everything that needs a GPU, on a package that is already built. `make gpu` builds and then runs this.
#
#   scripts/gpu_check.sh [tests] [sanitizer] [bench] [memory]     Default: all.
#
# PYTEST_ADDOPTS and BENCH_FLAGS pass options on.
set -uo pipefail
cd "$(dirname "$0")/.."

tests() {
  python -m pytest -q -k cuda -m "not whole_gpu" && PYTEST_ADDOPTS= python -m pytest -q -m whole_gpu
}

sanitizer() {
  local workload=tests/python/sanitizer_workload.py jobs=() only status=0
  for model in $(python "$workload"); do
    for tool in memcheck racecheck synccheck initcheck; do
      # racecheck reports the cluster copies of cuBLASLt's kernels, so it watches ours alone.
      [ "$tool" = racecheck ] && only=(--kernel-name kns=shardwise) || only=()
      (compute-sanitizer --tool "$tool" "${only[@]}" --error-exitcode 1 --print-limit 5 --report-api-errors no \
        --show-backtrace device python "$workload" "$tool" "$model" 2>&1 | sed -u "s/^/$tool $model: /") &
      jobs+=($!)
    done
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return "$status"
}

bench() {
  # shellcheck disable=SC2086  # The flags are meant to split.
  python -m shardwise bench opt-125m gpt-neo-1.3b gpt-neo-2.7b gpt-j-6b llama-3-8b --device cuda:0 \
    --batch 1 --batch 16 --prompt-tokens 128 --prompt-tokens 896 ${BENCH_FLAGS:-}
}

memory() {
  python benchmarks/wrapping.py gpt-neo-2.7b --device cuda && python benchmarks/loading.py gpt-neo-2.7b --device cuda
}

python -c 'import sys; from shardwise import _core; sys.exit(_core.count_gpus().problem or None)' || exit 1
[ $# -gt 0 ] || set -- tests sanitizer bench memory
failed=0
for stage in "$@"; do
  case "$stage" in
    tests | sanitizer | bench | memory) "$stage" || failed=1 ;;
    *) echo "$stage is no stage; use tests, sanitizer, bench or memory" >&2 && exit 2 ;;
  esac
done
exit "$failed"
