#!/bin/sh
# Tunes the schedules that come with the package. Delete Ling's file first to redo its kernels.
set -eu
tune() { python -m ling_jax.tune --store ling_jax/kernels/schedules.json "$@"; }

tune --model flash --layout a2 --chip 910_9362 --kernel kda --tokens 4096
tune --model flash --layout tp=1 --chip 910_9362 --kernel kda --tokens 4096
tune --model flash --layout a2
tune --model flash --layout a2 --tokens 8192 --kernel experts
tune --model flash --layout a3
tune --model tiny --layout tp=1 --chip 910B3
tune --model tiny --layout tp=1 --chip 910_9382
tune --model examples/flash-sparse.json --layout a2 --context 262144 --sequences 1 --sequences 32 \
  --kernel index_scores --kernel top_k --kernel mla_gathered
for chip in 910B3 910_9382; do
  tune --model Qwen/Qwen3-8B --layout tp=8 --chip "$chip" --sequences 1 --sequences 32 --tokens 512 \
    --kernel gqa_prefill --kernel gqa_decode
done
for tp in 8 2 1; do
  set -- --layout "tp=$tp" --chip 910B3 --sequences 32 --tokens 4096
  tune --model moonshotai/Kimi-Linear-48B-A3B-Instruct "$@" --kernel kda_unbounded
  tune --model Qwen/Qwen3-Next-80B-A3B-Instruct "$@" --kernel gdn
done
set -- --chip 910B3 --sequences 32 --tokens 4096
tune --model Qwen/Qwen3-Next-80B-A3B-Instruct --layout tp=8 --chip 910B3 --tokens 512 --kernel gdn
tune --model inclusionAI/Ling-2.6-flash --layout tp=8 "$@" --kernel lightning --kernel lightning_decode
tune --model inclusionAI/Ling-2.6-flash --layout tp=2 "$@" --kernel lightning

# A generated kernel goes by its fingerprint, so a change to a model or to the tiler retires these.
generated=ascend_xla_backend/graph/tiling/schedules.json
rm -f "$generated"
for layout in a2 a3; do
  python scripts/tune_generated.py --model flash --layout "$layout" --store "$generated"
done
