#!/usr/bin/env bash
# Everything that needs a GPU, on a package that is already built. `make gpu` builds and then runs this.
#
#   scripts/gpu_check.sh [tests] [sanitizer] [bench] [memory]     Default: all.
#
# PYTEST_ADDOPTS passes options on.
set -uo pipefail
cd "$(dirname "$0")/.."

tests() {
  export USE_HUB_KERNELS=0 # The reference is transformers' own code, and a machine without a network would wait for the hub.
  local pytest=(python -m pytest -q --exhaustive --may-lack "datasets embedders hub samples transformers writers")
  "${pytest[@]}" -k cuda -m "not whole_gpu" && PYTEST_ADDOPTS= "${pytest[@]}" -m whole_gpu
}

sanitizer() {
  local workload=tests/python/sanitizer_workload.py jobs=() status=0
  for model in $(python "$workload"); do
    for tool in memcheck racecheck synccheck initcheck; do
      # When threads launch at once, initcheck now and then misses a kernel's writes to a new allocation.
      local serial=$([ "$tool" = initcheck ] && echo --force-blocking-launches)
      (compute-sanitizer --tool "$tool" $serial --error-exitcode 1 --print-limit 5 --report-api-errors no \
        --show-backtrace device python "$workload" "$tool" "$model" 2>&1 | sed -u "s/^/$tool $model: /") &
      jobs+=($!)
    done
  done
  for job in "${jobs[@]}"; do wait "$job" || status=1; done
  return "$status"
}

bench() {
  local five=(opt-125m gpt-neo-1.3b gpt-neo-2.7b gpt-j-6b llama-3-8b) run=(python -m shardwise bench --device cuda:0)
  local batches=(--batch={8,9,16,17,32,33,64,65,128,129,256}) narrow=(--peer shardwise:int8 --peer shardwise:int4)
  local recent=(qwen3.5-9b gemma-4-31b gpt-oss-20b qwen3.5-35b-a3b-half glm-4.7-flash-half nemotron-3-nano-half)
  local offload=(--offload --prompt-tokens={16,4096} --new-tokens 16 --repeats 3)
  mkdir -p build &&
    "${run[@]}" "${five[@]}" --peer cublas --json >build/steps.json &&
    python benchmarks/throughput.py llama-3-8b --json | tee build/load.json &&
    python benchmarks/throughput.py llama-3-8b --quantize fp8-row --kv-cache-dtype fp8 --json | tee -a build/load.json &&
    python benchmarks/chart.py build/steps.json build/load.json build/speed.svg &&
    "${run[@]}" "${five[@]}" --peer transformers:compiled --peer transformers &&
    "${run[@]}" "${five[@]}" --peer shardwise:reproducible --peer shardwise:bfloat16 --batch 1 --batch 16 &&
    "${run[@]}" "${five[@]}" --prompt-tokens 896 --new-tokens 16 --repeats 7 &&
    "${run[@]}" "${five[@]}" --peer shardwise:reproducible --prompt-tokens 896 --new-tokens 1 --repeats 7 &&
    "${run[@]}" "${five[@]}" --peer shardwise:reproducible --prompt-tokens 2040 --new-tokens 1 --repeats 7 &&
    "${run[@]}" gpt-neo-1.3b --dtype float32 --peer shardwise:reproducible &&
    "${run[@]}" opt-125m llama-3-8b "${batches[@]}" --repeats 1 &&
    python benchmarks/splits.py &&
    "${run[@]}" gpt-j-6b llama-3-8b "${narrow[@]}" --batch 1 --batch 16 &&
    "${run[@]}" gpt-j-6b llama-3-8b "${narrow[@]}" --prompt-tokens 896 --new-tokens 1 --repeats 7 &&
    "${run[@]}" qwen3-8b gemma-2-9b falcon-7b mixtral-8x7b-half qwen3-30b-a3b-half --new-tokens 64 &&
    "${run[@]}" "${recent[@]}" --dtype bfloat16 &&
    "${run[@]}" "${recent[@]}" --dtype bfloat16 --batch={4,16,64,256} --prompt-tokens 32 --new-tokens 24 --repeats 1 &&
    "${run[@]}" qwen3.5-9b --dtype bfloat16 --peer cublas --prompt-tokens 4096 --new-tokens 1 &&
    "${run[@]}" qwen4-35b-a3b-half --dtype bfloat16 --prompt-tokens={128,4000,64000} --new-tokens 256 --repeats 3 &&
    "${run[@]}" llama-3-8b qwen3-30b-a3b-half "${offload[@]}" --memory 8GB &&
    "${run[@]}" qwen3-30b-a3b-half --quantize int4 "${offload[@]}" --memory 4GB &&
    python benchmarks/encoder.py &&
    python benchmarks/serving.py llama-3-8b --device cuda:0 &&
    python benchmarks/serving.py llama-3-8b --device cuda:0 --clients 1024 --rounds 1 --repeats 1 &&
    python benchmarks/serving.py llama-3-8b --device cuda:0 --long-prompts 8000 --prefix-tokens 8000 &&
    python benchmarks/scheduling.py --device cuda:0 &&
    python benchmarks/attention.py llama-3.2-1b llama-3-8b gpt-j-6b glm-4.7-flash-half --device cuda --tokens 8192 \
      --batch 1 --batch 16 &&
    python benchmarks/round_cost.py llama-3-8b lookup eagle3 dflash dspark llama-3.2-1b --dtype float16 &&
    python benchmarks/sampling.py llama-3-8b --device cuda &&
    python benchmarks/slices.py llama-3-8b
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
