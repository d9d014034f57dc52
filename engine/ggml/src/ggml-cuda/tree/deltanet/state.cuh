#pragma once

// The arithmetic that a tree and its commit share. Every rounding is spelled out: a compiler may contract a product and
// a sum in one kernel and not in the other.

#include "ggml-cuda/common.cuh"
#include "ggml-tree.h"

#include <cuda_pipeline_primitives.h>

#include <cstring>

static constexpr int GDN_TREE_PARTS   = 8;   // neighbouring lanes that share a vector
static constexpr int GDN_TREE_COLUMNS = 32;  // of a state, per block

static ggml_gdn_tree_params gdn_tree_params(const ggml_tensor * op) {
    ggml_gdn_tree_params p;
    memcpy(&p, op->op_params, sizeof(p));
    return p;
}

static __device__ int gdn_tree_key_head(const ggml_gdn_tree_params & p, int h) {
    return p.interleaved ? h / (p.H_v / p.H_k) : h % p.H_k;
}

// One thread's share of a vector of S floats: every eighth group of four, so that a warp reads whole lines.
template <int S> struct gdn_tree_slice {
    static constexpr int N = S / (4 * GDN_TREE_PARTS);

    float4 v[N] = {};

    __device__ void load(const float * src) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
            v[e] = ((const float4 *) src)[e * GDN_TREE_PARTS + threadIdx.x % GDN_TREE_PARTS];
        }
    }

    __device__ void store(float * dst) const {
#pragma unroll
        for (int e = 0; e < N; ++e) {
            ((float4 *) dst)[e * GDN_TREE_PARTS + threadIdx.x % GDN_TREE_PARTS] = v[e];
        }
    }

    // Starts to copy the thread's share to shared memory.
    static __device__ void fetch(float * dst, const float * src) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
            const int i = 4 * (e * GDN_TREE_PARTS + threadIdx.x % GDN_TREE_PARTS);
            __pipeline_memcpy_async(dst + i, src + i, sizeof(float4));
        }
    }

    // The thread's share of the product.
    __device__ float dot(const gdn_tree_slice & other) const {
        float sum = 0.0f;
#pragma unroll
        for (int e = 0; e < N; ++e) {
            sum = __fmaf_rn(v[e].x, other.v[e].x, sum);
            sum = __fmaf_rn(v[e].y, other.v[e].y, sum);
            sum = __fmaf_rn(v[e].z, other.v[e].z, sum);
            sum = __fmaf_rn(v[e].w, other.v[e].w, sum);
        }
        return sum;
    }

    // Takes a column of a state one node further.
    __device__ void advance(float decay, const gdn_tree_slice & k, float u) {
#pragma unroll
        for (int e = 0; e < N; ++e) {
            v[e].x = __fmaf_rn(k.v[e].x, u, __fmul_rn(decay, v[e].x));
            v[e].y = __fmaf_rn(k.v[e].y, u, __fmul_rn(decay, v[e].y));
            v[e].z = __fmaf_rn(k.v[e].z, u, __fmul_rn(decay, v[e].z));
            v[e].w = __fmaf_rn(k.v[e].w, u, __fmul_rn(decay, v[e].w));
        }
    }

    // The same for column c of value head h, from the node's record.
    __device__ void advance(const ggml_gdn_tree_params & p, const float * record, int h, int h_k, int c) {
        gdn_tree_slice k;
        k.load(record + p.layout.k + h_k * S);
        advance(record[p.layout.decay + h], k, record[p.layout.u + h * S + c]);
    }
};
