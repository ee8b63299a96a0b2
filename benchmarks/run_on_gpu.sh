#!/usr/bin/env bash
# Runs the tests and the benchmarks that need a GPU, from a checkout that is not installed.
#
#   benchmarks/run_on_gpu.sh OUTPUT_DIRECTORY [tests] [cost] [fine-tuning] [workloads]
#
# Without a network, set MODEL_DIRECTORY to a copy of MiniLM, GPT2_DIRECTORY to a copy of
# DistilGPT2, and DATA_DIRECTORY to the data that `python -m benchmarks.workloads`
# prepared. WORKLOAD_OPTIONS is passed to that command, for example
# "--timeout 540 --exclude distilgpt2 distilgpt2_lora".
set -euo pipefail
output=$(realpath -m "${1:?Pass an output directory.}")
shift
cd "$(dirname "$0")/.."
mkdir -p "$output"
export PYTHONPATH=. PYTHONUNBUFFERED=1 XLA_PYTHON_CLIENT_PREALLOCATE=false

for stage in ${*:-tests cost fine-tuning workloads}; do
  case $stage in
    tests) python3 -m pytest -q -n 12 --tb=line | tee "$output/tests.log" ;;
    cost) python3 -m benchmarks.step_cost --output "$output" ;;
    fine-tuning)
      for mode in "" --lora; do
        python3 examples/fine_tuning.py --compare $mode \
          ${MODEL_DIRECTORY:+--model "$MODEL_DIRECTORY"} \
          ${DATA_DIRECTORY:+--task "$DATA_DIRECTORY/docstrings.npz"}
      done | tee "$output/fine_tuning.md"
      ;;
    workloads)
      # Only this stage caches compiled programs, since `cost` measures compile times.
      JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-results/compilation_cache} \
        python3 -m benchmarks.workloads --jobs 16 --output-directory "$output" \
        ${MODEL_DIRECTORY:+--model-directory "$MODEL_DIRECTORY"} \
        ${GPT2_DIRECTORY:+--gpt2-directory "$GPT2_DIRECTORY"} \
        ${DATA_DIRECTORY:+--data-directory "$DATA_DIRECTORY"} \
        ${WORKLOAD_OPTIONS:-}
      ;;
    *)
      echo "Unknown stage '$stage'. Pass tests, cost, fine-tuning or workloads." >&2
      exit 2
      ;;
  esac
done
