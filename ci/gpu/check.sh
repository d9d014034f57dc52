#!/usr/bin/env bash
# The checks that need an NVIDIA GPU. Run them whenever a kernel changes.
#
#   ci/gpu/check.sh BIN_DIR
#
# BIN_DIR holds a CUDA build's test-backend-ops, test-tree-decode and test-tree-sources. Python needs numpy and gguf.
# The checks run side by side; each prints its last lines, or its whole log if it fails.
set -uo pipefail

[[ -x ${1:-}/test-backend-ops ]] || { sed -n '2,7s/^# \?//p' "$0" >&2; exit 2; }

root=$(realpath "$(dirname "$0")/../..")
bin=$(realpath "$1")
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export LD_LIBRARY_PATH=$bin:${LD_LIBRARY_PATH:-}

names=() jobs=()
start() {
    local name=$1; shift
    "$@" >"$logs/$name" 2>&1 &
    names+=("$name") jobs+=($!)
}

# test-backend-ops also succeeds when it finds no device, or when the device supports no case
ops() {
    local log=$logs/ops.$BASHPID
    "$@" -b CUDA0 | tee "$log" && grep -Eq '^ *[1-9][0-9]*/[0-9]+ tests passed' "$log"
}

# sanitize NAME TOOL OPS [PATTERN]
sanitize() {
    start "$1 $2" ops compute-sanitizer --tool "$2" --error-exitcode 1 "$bin/test-backend-ops" -o "$3" -p "${4:-.}"
}

for op in GATED_DELTA_NET_TREE TOP_LOGITS FLASH_ATTN_TREE; do
    start "$op" ops "$bin/test-backend-ops" -o "$op"
    sanitize "$op" memcheck "$op"
done

# racecheck is slow, so it gets the small cases that still reach every path
sanitize GATED_DELTA_NET_TREE racecheck GATED_DELTA_NET_TREE 'S=(32|128),H_k=2,H_v=6,n_nodes=(3|24|70),'
sanitize TOP_LOGITS racecheck TOP_LOGITS
sanitize FLASH_ATTN_TREE racecheck FLASH_ATTN_TREE 'D=256.*n_nodes=(7|9),|D=128.*n_nodes=(5|33),.*type_K=q4_0'

# On Ampere and newer, these cases also require the batch kernel's rounding, its bits and its fusions.
capability=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader -i 0)
((${capability%.*} < 8)) || export GGML_TEST_MMQ_BATCH=1

matmuls=MMQ_BATCH,MMQ_BATCH_FUSED,MMQ_BATCH_EXPERTS
start MMQ_BATCH ops "$bin/test-backend-ops" -o "$matmuls,MMQ_BATCH_EXACT" -j 4
for types in 'q[48]_0|q2_K' 'q[34]_K' 'q[56]_K' 'iq3_.*' 'iq4_.*'; do
    sanitize "MMQ_BATCH $types" memcheck "$matmuls" "=($types),.*(m=(121|129|153|184|4098),|n_tokens=(5|17|70),)"
    sanitize "MMQ_BATCH $types" racecheck "$matmuls" "=($types),.*(m=(129|184),|n_tokens=(5|17),)"
done
sanitize "MMQ_BATCH with stages reused" racecheck MMQ_BATCH 'q4_K,m=52001,'
sanitize MMQ_BATCH_EXPERTS memcheck MMQ_BATCH_EXPERTS 'n_expert=(70|512),'
sanitize MMQ_BATCH_EXPERTS racecheck MMQ_BATCH_EXPERTS 'n_expert=70,.*n_tokens=65,shared=1'

PYTHONPATH=$root:$root/tests:${PYTHONPATH:-} python3 -c \
    'import demo_models, shutil, sys; shutil.copy(demo_models.target_with_mtp_f32(), sys.argv[1])' "$logs/target.gguf" || exit

for cases in 'shapes.*' 'sequences.*|rules|shortlist' 'long_fa1.*' 'long_fa0.*' 'composed_s.*'; do
    start "tree-decode ${cases%%.*}" "$bin/test-tree-decode" "$logs/target.gguf" 1e-2 "$cases"
done

start "tree-sources" "$bin/test-tree-sources" "$logs/target.gguf" "$logs/target.gguf" 5e-2 'rows.*|one_pass|lost_commit'

failed=0
for i in "${!jobs[@]}"; do
    if wait "${jobs[i]}"; then
        printf 'ok      %s: %s\n' "${names[i]}" \
            "$(grep -Eoh '[0-9]+/[0-9]+ tests passed|SUMMARY.*|largest difference.*' "$logs/${names[i]}" | paste -sd ' ')"
    else
        printf 'FAILED  %s\n' "${names[i]}"
        grep -v 'OK' "$logs/${names[i]}"
        failed=$((failed + 1))
    fi
done

echo "$((${#jobs[@]} - failed)) passed, $failed failed"
((failed == 0))
