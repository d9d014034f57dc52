#pragma once

// Mixtures of experts in mmq-batch.
//
// A pair is a token and one of its experts; a shared expert is the last of each token's slots. Pair number
// token*nslots + slot is a column of every result. The pairs of an expert form chunks of up to 8, the columns of an MMA,
// so an expert is read once unless more than 8 tokens chose it. No tile is cut, which leaves no partial sums.

#include "types.cuh"

static constexpr int MMQ_BATCH_MAX_EXPERTS = 512;
static constexpr int MMQ_BATCH_MAX_USED    = 15;

struct alignas(32) mmq_batch_chunk {
    int16_t expert;
    int16_t npairs;
    int16_t pairs[MMQ_BATCH_GROUP_COLS];
    uint8_t tokens[MMQ_BATCH_GROUP_COLS];
};

static_assert(MMQ_BATCH_MAX_COLS <= 256, "a byte holds a token");

struct mmq_batch_routing {
    int  ntokens;
    int  nexperts;
    int  nused;
    bool has_shared;

    // on the device, written by mmq_batch_route
    mmq_batch_chunk * chunks;   // those of the shared expert, then the others
    int *             nrouted;  // how many others
    float *           weights;  // of each pair; null if the experts are given

    __host__ __device__ int nslots() const { return nused + has_shared; }

    __host__ __device__ int npairs() const { return ntokens * nslots(); }

    __host__ __device__ int nshared() const {
        return has_shared ? (ntokens + MMQ_BATCH_GROUP_COLS - 1) / MMQ_BATCH_GROUP_COLS : 0;
    }
};

// Matrices of experts with the same activations. Each dst has a column for every pair.
struct mmq_batch_experts_product {
    mmq_batch_product product;
    int64_t           stride_expert[MMQ_BATCH_MAX_MATRICES];  // in bytes; 0 for the shared expert
    mmq_batch_routing routing;

    // y has a column for every pair, not for every token, and the results are multiplied by any weights of pairs.
    bool is_down;
};

// Where each token's experts come from.
struct mmq_batch_choice {
    // [token][expert]. The weights are the softmax probabilities of the best over their sum, which is at least min_sum.
    // The shared expert's weight is the sigmoid of shared_logits[token].
    const float * logits;
    const float * shared_logits;
    float         min_sum;

    // or else given, [token][slot]
    const int32_t * ids;
    int64_t         stride_ids;
};

void mmq_batch_route(const mmq_batch_routing & routing, const mmq_batch_choice & choice, cudaStream_t stream);

// Divides the matrices among the CUDA blocks, and multiplies. With is_down and weights, another such product and a small
// kernel must have come since mmq_batch_route: this one reads the routing before it waits for them.
void mmq_batch_mul_experts(mmq_batch_experts_product & experts, int device, cudaStream_t stream);
