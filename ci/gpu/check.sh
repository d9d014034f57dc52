#!/usr/bin/env bash
# The checks that need an NVIDIA GPU. Run them whenever a kernel changes.
#
#   ci/gpu/check.sh [--geforce] BIN_DIR [PATTERN]
#
# BIN_DIR holds a CUDA build's llama-server, test-backend-ops, test-tree-decode and test-tree-sources.
# Python needs numpy, gguf and tqdm.
# On Hopper, also run it with --geforce on a build with GGML_CUDA_GEFORCE, which has the kernels of all other cards.
# The checks run side by side; each prints its last lines, or its whole log if it fails. PATTERN picks them by name.
set -uo pipefail

geforce=
[[ ${1:-} != --geforce ]] || { geforce=1; shift; }
[[ -x ${1:-}/test-backend-ops ]] || { sed -n '2,9s/^# \?//p' "$0" >&2; exit 2; }

source "$(dirname "$0")/jobs.sh" "$@"
backend=CUDA0

# sanitize NAME TOOL OPS [PATTERN]
sanitize() {
    start "$1 $2" ops compute-sanitizer --tool "$2" --error-exitcode 1 "$bin/test-backend-ops" -o "$3" -p "${4:-.}"
}

capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader -i 0) || exit
hopper=0
[[ $capability != 9.0 || $geforce ]] || hopper=1

# Hopper's attention has the same bits as the other, so only the log shows which of them ran.
attention() {
    ops "$bin/test-backend-ops" -o "$1" &&
        (($(grep -cm 1 'attention uses warpgroup MMAs' "$logs/$1") == hopper))
}

for op in GATED_DELTA_NET_TREE TOP_LOGITS; do
    start "$op" ops "$bin/test-backend-ops" -o "$op"
done
for op in ATTN_TREE FLASH_ATTN_RING; do
    start "$op" attention "$op"
done

sanitize GATED_DELTA_NET_TREE memcheck GATED_DELTA_NET_TREE
sanitize TOP_LOGITS memcheck TOP_LOGITS
sanitize ATTN_TREE memcheck ATTN_TREE 'n_context=([0-9]{1,3}|1021),'
sanitize FLASH_ATTN_RING memcheck FLASH_ATTN_RING 'n_kv=[0-9]{1,4},'

# racecheck is slow, so it gets the small cases that still reach every path
sanitize GATED_DELTA_NET_TREE racecheck GATED_DELTA_NET_TREE 'S=(32|128),H_k=2,H_v=6,n_nodes=(3|33),'
sanitize TOP_LOGITS racecheck TOP_LOGITS
sanitize ATTN_TREE racecheck ATTN_TREE 'type_K=(\w+),type_V=\1,n_context=(413|30|0),n_nodes=[179],'
sanitize FLASH_ATTN_RING racecheck FLASH_ATTN_RING 'n_kv=[0-9]{1,4},n_nodes=(1|9|24),.*type_K=q4_0'

# On Ampere and newer, these cases also require the batch kernel's rounding, its bits and its fusions.
((${capability%.*} < 8)) || export GGML_TEST_MMQ_BATCH=1
((!hopper)) || export GGML_TEST_MMQ_F16=1

matmuls=MMQ_BATCH,MMQ_BATCH_FUSED,MMQ_BATCH_EXPERTS
start MMQ_BATCH ops "$bin/test-backend-ops" -o "$matmuls,MMQ_BATCH_EXACT" -j 4
for types in 'q[48]_0|q2_K' 'q[34]_K' 'q[56]_K' 'iq3_.*' 'iq4_.*' 'iq[12]_.*' 'q[45]_1|q5_0|..fp4'; do
    sanitize "MMQ_BATCH $types" memcheck "$matmuls" "=($types),.*(m=(121|129|153|184|4098),|n_tokens=(5|17|70),)"
    sanitize "MMQ_BATCH $types" racecheck "$matmuls" "=($types),.*(m=(129|184),|n_tokens=(5|17),)"
done
sanitize "MMQ_BATCH with stages reused" racecheck MMQ_BATCH 'q8_0,m=4098,.*int8=1'
sanitize "MMQ_BATCH in F16 with stages reused" racecheck MMQ_BATCH 'q4_K,m=52001,.*int8=0'
sanitize "MMQ_BATCH alone" memcheck MMQ_BATCH_EXPERTS,MMQ_BATCH_EXACT 'm=(33|17),|q4_K,m=144,k'
sanitize "MMQ_BATCH alone" racecheck MMQ_BATCH_EXPERTS 'q4_K,m=144,k=768'
sanitize MMQ_BATCH_EXPERTS memcheck MMQ_BATCH_EXPERTS 'n_expert=(70|512),'
sanitize MMQ_BATCH_EXPERTS racecheck MMQ_BATCH_EXPERTS 'n_expert=70,.*n_tokens=65,shared=1'

# The kernels of prompts.
start MMQ_WIDE ops "$bin/test-backend-ops" -o MMQ_WIDE,MMQ_WIDE_EXACT,MMQ_WIDE_FUSED,MMQ_WIDE_EXPERTS -j 4
sanitize MMQ_WIDE memcheck MMQ_WIDE,MMQ_WIDE_EXPERTS,MMQ_WIDE_FUSED 'm=(131|48),|n_expert=9,|n_seqs=3'
sanitize MMQ_WIDE racecheck MMQ_WIDE '(q4_K,m=(131|48)|(q8_0|iq3_s),m=131),.*int8=0|(q4_K|q6_K|iq4_xs),m=131,.*int8=1'
sanitize "MMQ_WIDE fused" racecheck MMQ_WIDE_EXPERTS,MMQ_WIDE_FUSED 'q6_K,n_expert=9,|gate=0,n_seqs=3,int8=0'
start GATED_DELTA_NET ops "$bin/test-backend-ops" -o GATED_DELTA_NET -j 3 \
    -p 'head_size=128,n_seq_tokens=([0-9]{2,3}|2048),n_seqs=[12],'
for tool in memcheck racecheck; do
    sanitize GATED_DELTA_NET $tool GATED_DELTA_NET 'head_count=[34],head_size=128,n_seq_tokens=(65|129),.*kda=0'
    sanitize CONCAT $tool CONCAT 'ne_a=.(3,131|70,37),'
done

write_models tiny tiny-moe 27b-thin || exit

for cases in 'shapes.*' 'sequences.*|rules|shortlist' 'long_fa1.*' 'long_fa0.*' 'composed_s.*'; do
    start "tree-decode ${cases%%.*}" "$bin/test-tree-decode" "$logs/target.gguf" 1e-2 "$cases"
done

if ((${capability%.*} >= 8)); then
    for model in tiny tiny-moe; do
        for cache in f16 q8_0 q4_0; do
            start "bits $model $cache" "$bin/test-tree-decode" "$logs/$model.gguf" 0 "bits_.*_${cache}_.*"
        done
    done
    start fusions "$bin/test-tree-decode" "$logs/27b-thin.gguf" 0 fusions

    replies=("$bin/llama-server" --prompts "$demo/demo-prompts.jsonl")
    start "replies with MTP" python3 "$root/bench/identity.py" "${replies[@]}" -n 64 --count 8 \
        "$logs/target-q8_0.gguf" "--spec-type draft-mtp"
    # on random weights, only the model itself guesses right
    start "replies at the 27B's widths" python3 "$root/bench/identity.py" "${replies[@]}" -n 32 --count 4 --budgets 23 \
        "$logs/27b-thin.gguf" "-md $logs/27b-thin.gguf --spec-type draft-simple"
    start "replies of split prompts" python3 "$root/bench/splitting.py" "${replies[@]}" -n 32 \
        "-m $demo/demo-target.gguf -md $demo/demo-draft.gguf"
    # cuBLAS reads prompts with such weights, so their bits follow the split
    start "bits F32" "$bin/test-tree-decode" "$logs/target.gguf" 0 'bits_(shapes|sequences|turns)_f16_unified1'
    start "bits on two devices" env GGML_CUDA_DEVICES=2 "$bin/test-tree-decode" "$logs/tiny.gguf" 0 'bits_s.*_f16_unified1'
fi
start "tensor split" env GGML_CUDA_DEVICES=2 \
    "$bin/test-tree-decode" "$logs/two-heads.gguf" 1e-2 'sequences_fa1_unified0|shortlist' tensor

start "tree-sources" "$bin/test-tree-sources" "$logs/target.gguf" "$logs/target.gguf" 5e-2 'rows.*|one_pass|lost_commit'

finish
