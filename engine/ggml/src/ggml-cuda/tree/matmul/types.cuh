#pragma once

// Data layouts and launch functions shared by the mmq-batch files. As in MMQ, x are the weights and y the activations.
//
// A product takes two launches: mmq_batch_quantize makes y, and mmq_batch_mul multiplies up to four matrices with it.
// The work is cut into units, a tile of rows times a run of values, and each CUDA block takes an equal run of units.
// A tile that one block covers goes straight to dst. The other tiles are left as partial sums, which their next
// reader adds up in a fixed order: the following mmq_batch_quantize, or else mmq_batch_finish.
//
// On Hopper, mmq_batch_mul_f16 takes the place of mmq_batch_mul for the common types, with larger tiles and y in F16.
//
// The cuts follow from the matrices' shapes and types and from the device. A column therefore gets the same bits
// whatever else is in its batch.

#include "ggml-cuda/common.cuh"
#include "type-list.h"

static constexpr int MMQ_BATCH_TILE_ROWS     = 128;
static constexpr int MMQ_BATCH_F16_TILE_ROWS = 256;
static constexpr int MMQ_BATCH_GROUP_COLS    = 8;  // columns of one MMA
static constexpr int MMQ_BATCH_MAX_GROUPS    = 8;  // per CUDA block; more columns take several passes
static constexpr int MMQ_BATCH_MAX_COLS      = 256;
static constexpr int MMQ_BATCH_MAX_MATRICES  = 4;

// The types of Hopper's kernel. The others take more instructions to widen than int8's scales cost up to 32 columns.
// clang-format off
#define MMQ_BATCH_F16_TYPES(X) \
    X(GGML_TYPE_Q8_0) X(GGML_TYPE_Q3_K) X(GGML_TYPE_Q4_K) X(GGML_TYPE_Q5_K) X(GGML_TYPE_Q6_K) X(GGML_TYPE_IQ4_XS) \
    X(GGML_TYPE_F32) X(GGML_TYPE_F16) X(GGML_TYPE_BF16)
// clang-format on

static constexpr __host__ __device__ bool mmq_batch_is_float(const ggml_type type) {
    return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16;
}

// One row of a unit.
struct mmq_batch_format {
    int nvalues;  // 0 for a type that is not supported
    int nbytes;
    int cost;

    // What the distance between rows must be a multiple of.
    constexpr __host__ __device__ int alignment() const { return nbytes % 16 == 0 ? 16 : nbytes & -nbytes; }
};

static constexpr __host__ __device__ mmq_batch_format mmq_batch_format_of(const ggml_type type) {
    switch (type) {
#define MMQ_BATCH_CASE(type, block, block_values, nvalues, cost) \
    case type:                                                   \
        return { nvalues, int(sizeof(block)) * nvalues / block_values, cost };
        MMQ_BATCH_TYPES(MMQ_BATCH_CASE)
#undef MMQ_BATCH_CASE
        default:
            return {};
    }
}

// The magnitudes of 32 rounded activations add up to at most this, which bounds their sum with any weights. It costs
// precision only where the 32 are of nearly one size, and so have the most to spare.
static constexpr int MMQ_BATCH_MAX_Y_SUM = 2047;

// The activations' scales are stored times this; see dot.cuh.
static constexpr float MMQ_BATCH_Y_GAIN = 0x1p64f;

// 8 columns of 128 activations, with one scale for each sub-block of 32.
// Lane 4*column + t of a warp finds its MMA operands at its own index, so loads have no bank conflicts.
// Whole cache lines are copied to shared memory with the fewest L2 requests.
struct alignas(128) mmq_batch_y_q8 {
    static constexpr int nvalues = 128;

    int4   qs[2][WARP_SIZE];            // word w of qs[p] holds the 4 values from 64*p + 16*w + 4*t
    float2 d[2][MMQ_BATCH_GROUP_COLS];  // of the two sub-blocks in qs[p], exact in TF32
    float  sums[WARP_SIZE];             // of the rounded values of sub-block t, as TF32
};

// 8 columns of 128 activations for Hopper's warpgroup MMAs, which read them from shared memory as they lie here.
struct alignas(128) mmq_batch_y_f16 {
    static constexpr int nvalues = 128;

    // pairs[2*i + j][column][t] holds the 2 values from 16*i + 4*t + 2*j, which is where the decoders' fall in an MMA.
    half2 pairs[16][MMQ_BATCH_GROUP_COLS][4];

    // A power of 2, the same for both halves of 256 values, that keeps them within the range of F16.
    float d[MMQ_BATCH_GROUP_COLS];
};

// 8 columns of 32 activations for weights that are not quantized.
struct alignas(128) mmq_batch_y_f32 {
    static constexpr int nvalues = 32;

    float4 values[2][WARP_SIZE];  // values[h] holds the 4 from 16*h + 4*t
};

// The activations, as arrays of [run of values][column group].
struct mmq_batch_y {
    mmq_batch_y_q8 *  q8;
    mmq_batch_y_f16 * f16;  // if not null, takes the place of q8
    mmq_batch_y_f32 * f32;  // null if all matrices are quantized

    // Quantization does not depend on a column's scale, so the factor of an RMS norm is applied to the product instead
    // and no kernel has to see a whole column. If not null: the sums of squares, [column][256 values].
    float * squares;
    float   eps;  // of either kind of norm

    int nvalues;  // per column
    int ncols;
    int npasses;
    int ngroups;  // per pass

    __host__ __device__ int ncols_padded() const { return npasses * ngroups * MMQ_BATCH_GROUP_COLS; }

    // Of the kernel that multiplies with these.
    __host__ __device__ int tile_rows() const { return f16 ? MMQ_BATCH_F16_TILE_ROWS : MMQ_BATCH_TILE_ROWS; }

    // The length of one of the arrays.
    template <typename y_t> size_t size() const { return size_t(nvalues / y_t::nvalues) * npasses * ngroups; }
};

// An FP32 matrix that may still have to be added up.
struct mmq_batch_f32 {
    float * data;
    int64_t stride_col;
    int     stride_256;  // from one run of 256 values to the next

    // [CUDA block][its first tile, its last tile][column][row]; null if no tile is left as partial sums
    float * partials;
    int     units_per_tile;
    int     units_per_block;

    // If not 0, each column is the sum of this many vectors that follow each other in data: the results of experts.
    int nvectors;

    int tile_rows = MMQ_BATCH_TILE_ROWS;  // of the partial sums; a power of 2

    bool is_complete() const { return !partials && nvectors == 0; }
};

struct mmq_batch_matrix {
    const char *  x;
    int           stride_row;  // in bytes
    int           nrows;
    ggml_type     type;
    bool          constant;  // no earlier kernel writes x
    mmq_batch_f32 dst;

    // set by mmq_batch_plan, like the partial sums of dst
    int first_block;

    __host__ __device__ int ntiles(const int tile_rows = MMQ_BATCH_TILE_ROWS) const {
        return (nrows + tile_rows - 1) / tile_rows;
    }
};

struct mmq_batch_product {
    mmq_batch_matrix matrices[MMQ_BATCH_MAX_MATRICES];
    int              nmatrices;
    int              nblocks;  // per pass
    mmq_batch_y      y;

    // Weights that Hopper's kernel leaves in L2 for a later product, while the kernels between the two leave DRAM idle.
    const char * later;
    int          nbytes_later;

    __device__ int matrix_of_block(const int block) const {
        int i = 0;
        while (i + 1 < nmatrices && block >= matrices[i + 1].first_block) {
            ++i;
        }
        return i;
    }
};

enum mmq_batch_op {
    MMQ_BATCH_OP_COPY,        // a
    MMQ_BATCH_OP_NORM,        // rms_norm(a) * weight
    MMQ_BATCH_OP_ADD_NORM,    // rms_norm(sum = a + b) * weight
    MMQ_BATCH_OP_SILU,        // a * silu(b)
    MMQ_BATCH_OP_SIGMOID,     // a * sigmoid(b)
    MMQ_BATCH_OP_GATED_NORM,  // rms_norm(a) * weight * silu(b), the norm over each head
};

// How the activations are computed.
struct mmq_batch_input {
    mmq_batch_op  op;
    mmq_batch_f32 a;
    mmq_batch_f32 b;
    const float * weight;
    float *       sum;        // contiguous
    int           norm_size;  // a whole column, or for a gated norm 32, 64, 128 or 256
};

// The shape of ncols columns of activations, without storage.
mmq_batch_y mmq_batch_shape(int nvalues, int ncols);

// As many CUDA blocks of a matrix multiplication as the GPU holds at once.
int mmq_batch_max_blocks(int device);
int mmq_batch_f16_max_blocks(int device);  // 0 if it cannot run that kernel

// Divides the matrices of a product among the CUDA blocks. partials has room for mmq_batch_partials_size floats.
size_t mmq_batch_partials_size(const mmq_batch_y & y, int device);
void   mmq_batch_plan(mmq_batch_product & product, float * partials, int device);

void mmq_batch_quantize(const mmq_batch_input & input, const mmq_batch_y & y, cudaStream_t stream);
void mmq_batch_mul(const mmq_batch_product & product, cudaStream_t stream);
void mmq_batch_mul_f16(const mmq_batch_product & product, cudaStream_t stream);  // for y.f16
void mmq_batch_finish(const mmq_batch_product & product, cudaStream_t stream);

// Writes the sums of src's vectors, y.ncols columns of y.nvalues, to the contiguous dst.
void mmq_batch_add_vectors(const mmq_batch_f32 & src, const mmq_batch_y & y, float * dst, cudaStream_t stream);
