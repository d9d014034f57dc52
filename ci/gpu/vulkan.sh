#!/usr/bin/env bash
# The checks of the Vulkan shaders, on the first Vulkan device. Run them whenever a shader changes.
#
#   ci/gpu/vulkan.sh [--short] BIN_DIR
#
# BIN_DIR holds a Vulkan build's test-backend-ops, test-tree-decode and llama-server. Python needs numpy, gguf and tqdm.
# --short leaves out the large cases and the server, for lavapipe. To run without cooperative matrices, set
# GGML_VK_DISABLE_COOPMAT=1. With VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation, any of its errors fails a check.
set -uo pipefail

short=
[[ ${1:-} != --short ]] || { short=1; shift; }
[[ -x ${1:-}/test-backend-ops ]] || { sed -n '2,8s/^# \?//p' "$0" >&2; exit 2; }

source "$(dirname "$0")/jobs.sh" "$@"
export GGML_VK_VISIBLE_DEVICES=0 GGML_VK_DISABLE_COOPMAT2=1 GGML_TEST_SAME_BITS=1
backend=Vulkan0

device=$(grep "ggml_vulkan: 0 =" <("$bin/test-backend-ops" -o NONE 2>&1)) || { echo "there is no Vulkan device" >&2; exit 1; }
echo "$device"
write_models tiny tiny-moe || exit

types='type(_a)?=(q[48]_0|q[3456]_K|iq3_s|iq4_nl|iq4_xs|b?f16|f32),'
start TOP_LOGITS ops "$bin/test-backend-ops" -o TOP_LOGITS
start GATED_DELTA_NET_TREE ops "$bin/test-backend-ops" -o GATED_DELTA_NET_TREE
start "prompts' attention" ops "$bin/test-backend-ops" -o FLASH_ATTN_RING -p as_prompt=1

# what a device without our shaders runs
composed() {
    ! GGML_VK_STOCK_KERNELS=1 ops "$bin/test-backend-ops" -o TOP_LOGITS &&
        GGML_VK_STOCK_KERNELS=1 "$bin/test-tree-decode" "$logs/target.gguf" 1e-2 'shapes_fa1_unified1'
}

compute_mib() {
    "$bin/llama-server" --print-plan auto -m "$logs/hollow.gguf" -c 49152 --spec-type none -v 2>&1 |
        grep -Po 'Vulkan0 .*\+ +\K\d+(?=\) \+)' | tail -1 | grep .
}

# Prompts read a copy of one layer's cache, 192 MiB of the 27B's here, however many slots there are.
memory() {
    local ours stock
    python3 -c 'import pathlib, sys; from llama_cpp.dflash.bench.shapes import write_hollow
write_hollow("27b", pathlib.Path(sys.argv[1]))' "$logs/hollow.gguf" &&
        ours=$(compute_mib) && stock=$(GGML_VK_STOCK_KERNELS=1 compute_mib) || return
    echo "$ours MiB of compute buffers against $stock"
    ((stock < ours && ours <= stock + 192))
}
start memory memory

# products OPS PATTERN. Cooperative matrices give the same bits, so only the log shows that they ran: on whole rows,
# and in parts.
products() {
    local n_ways=0
    [[ $device != *KHR_coopmat ]] || n_ways=2
    ops "$bin/test-backend-ops" -o "$1" -p "$2" 2>&1 | tee "$logs/ways.$1" &&
        (($(grep -o 'use cooperative matrices.*' "$logs/ways.$1" | sort -u | wc -l) == n_ways))
}

if [[ $short ]]; then
    start ATTN_TREE ops "$bin/test-backend-ops" -o ATTN_TREE -p 'type_K=(\w+),type_V=\1,n_context=(413|31|0),n_nodes=[179],'
    start products products MMQ_BATCH "${types}m=129,|q4_K,m=48,"
    start "bits tiny" "$bin/test-tree-decode" "$logs/tiny.gguf" 0 'bits_sequences_q8_0_unified1'
    finish
fi

start ATTN_TREE ops "$bin/test-backend-ops" -o ATTN_TREE -p 'n_context=[0-9]{1,5},'
start products ops "$bin/test-backend-ops" -o MMQ_BATCH -p "${types}m=(121|129|153|184|4098),"
start "bits of products" products MMQ_BATCH_EXACT "${types}m=[0-9]{1,4},k=[0-9]*[02468],int8=0"
start "tree-decode" "$bin/test-tree-decode" "$logs/target.gguf" 1e-2 'shapes_fa1.*|sequences_fa1.*|rules|shortlist'
start composed composed
for model in tiny tiny-moe; do
    for cache in f16 q8_0 q4_0; do
        start "bits $model $cache" "$bin/test-tree-decode" "$logs/$model.gguf" 0 "bits_(shapes|sequences|turns)_${cache}_.*"
    done
done
start replies python3 "$root/bench/identity.py" "$bin/llama-server" --prompts "$demo/demo-prompts.jsonl" -n 64 \
    --budgets auto "$demo/demo-target.gguf" "-md $demo/demo-draft.gguf"
finish
