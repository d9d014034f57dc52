// Wide products in int8. A CUDA block takes a tile of 128 rows, and each of its warps decodes 16 of them once for up to
// 128 columns. A sum is one chain over its row's values, so its bits do not depend on the batch.
//
// The limit is not the MMAs but the register file, through which each of their results passes twice for its two scales.

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)

#    include "stream.cuh"
#    include "wide.cuh"

#    include <algorithm>

namespace {

constexpr int NWORKERS = MMQ_BATCH_TILE_ROWS / 16 * WARP_SIZE;
constexpr int NTHREADS = NWORKERS + MMQ_BATCH_LOAD_THREADS;

constexpr int GROUPS_WIDE   = 16;
constexpr int GROUPS_NARROW = 4;

// The tiles that would leave SMs idle in a last wave, and a wave before them, are cut into pieces along their rows.
// A piece continues the sums that the one before it has left in dst. That one is a whole wave earlier among the blocks,
// so it has started, and has nearly always ended.
struct schedule {
    int nrow_tiles;
    int ncol_tiles;
    int nk;  // runs of 256 values
    int ncut    = 0;
    int npieces = 1;

    __host__ __device__ int nwhole() const { return nrow_tiles * ncol_tiles - ncut; }

    // In the time of one run. A piece's start and end take about one more.
    float time(const int nsm) const {
        return nwhole() / nsm * (nk + 1.0f) +
               (nwhole() % nsm + ncut * npieces + nsm - 1) / nsm * (float(nk) / npieces + 1.0f);
    }

    static schedule best(const int nrow_tiles, const int ncol_tiles, const int nk, const int nsm) {
        const int ntiles = nrow_tiles * ncol_tiles;

        schedule best = { nrow_tiles, ncol_tiles, nk };
        for (int npieces = 2; ntiles > nsm && npieces <= std::min(nk, 8); ++npieces) {
            const schedule cut = { nrow_tiles, ncol_tiles, nk, nsm + ntiles % nsm, npieces };

            best = cut.time(nsm) < best.time(nsm) ? cut : best;
        }
        return best;
    }
};

struct wide_args {
    mmq_batch_product product;  // first_block counts tiles of rows
    schedule          plan;
    int *             progress;  // the pieces that are done, of each tile that is cut
};

#    ifdef AMPERE_MMA_AVAILABLE

// With the scales as floats there is one level of sums, and so room for twice the columns of mmq_batch_dot.
template <typename decoder>
__device__ __forceinline__ mmq_batch_float_block with_float_scales(const decoder &             from,
                                                                   const mmq_batch_int_block & w) {
    return { w.q, from.d * float(w.scale), {}, from.d * float(w.scale_2) };
}

template <typename decoder>
__device__ __forceinline__ mmq_batch_float_block with_float_scales(const decoder &, const mmq_batch_float_block & w) {
    return w;
}

// Adds 128 values, from sub-block s0 of the unit on.
template <ggml_type type, int ngroups>
__device__ __forceinline__ void add_run(float (&sums)[ngroups][4],
                                        mmq_batch_decoder<type> (&decoders)[2],
                                        const mmq_batch_row<type> (&x)[2],
                                        const int              s0,
                                        const mmq_batch_y_q8 * y) {
    constexpr mmq_batch_form form = mmq_batch_decoder<type>::form;

#        pragma unroll
    for (int p = 0; p < 2; ++p) {
        mmq_batch_float_block w[2][2];  // [sub-block][row]
#        pragma unroll
        for (int i = 0; i < 4; ++i) {
            w[i / 2][i % 2] = with_float_scales(decoders[i % 2], decoders[i % 2].next(x[i % 2], s0 + 2 * p + i / 2));
        }
#        pragma unroll
        for (int n = 0; n < ngroups; ++n) {
            const int4   b  = y[n].qs[p][threadIdx.x];
            const float4 dy = *(const float4 *) &y[n].d[p][2 * (threadIdx.x % 4)];

            mmq_batch_add_block<form>(sums[n], w[0], make_int2(b.x, b.y), make_float2(dy.x, dy.z));
            mmq_batch_add_block<form>(sums[n], w[1], make_int2(b.z, b.w), make_float2(dy.y, dy.w));

            // Loads that the compiler moves further ahead take more registers than there are.
            if (n % 8 == 7) {
                __syncwarp();
            }
        }
    }
}

template <int ngroups> struct alignas(128) shared_header {
    mmq_batch_handover<NWORKERS> handover;
    float                        factors[ngroups * MMQ_BATCH_GROUP_COLS];
};

// A step is a run of 128 activations. One loads while the other is in use, and so does a unit of weights.
template <ggml_type type, int ngroups> struct shared : shared_header<ngroups> {
    mmq_batch_y_q8 y[2][ngroups];
    char           x[2][mmq_batch_unit<type>::nbytes_tile];
    uint32_t       code_book[mmq_batch_grid<type>::size + 4];
};

// The runs of 256 values from k0 to before k1.
struct piece_span {
    const mmq_batch_matrix & mat;
    int                      k0;
    int                      k1;
};

template <ggml_type type, int ngroups>
__device__ __forceinline__ void load_piece(shared<type, ngroups> & stages,
                                           const piece_span &      span,
                                           const mmq_batch_tile &  tile,
                                           const mmq_batch_y_q8 *  y,
                                           const int               stride_run) {
    using unit = mmq_batch_unit<type>;
    static_assert(sizeof(stages) <= MMQ_BATCH_NBYTES_SHARED, "all fits");

    const auto load_x = [&](const int step) {
        const int i = step / unit::nruns;
        mmq_batch_load_x(ggml_cuda_cvta_generic_to_shared(stages.x[i % 2]), tile, i, unit::of(span.mat, i));
    };

#        pragma unroll 1
    for (int step = 2 * span.k0; step < 2 * span.k1; ++step) {
        stages.handover.wait_until_free(mmq_batch_ring<2>{ step % 2, (step / 2 - span.k0) & 1 });
        if (unit::nruns == 1 || step == 2 * span.k0) {
            load_x(step);
        }
        mmq_batch_load_run<sizeof(stages.y[0])>(ggml_cuda_cvta_generic_to_shared(stages.y[step % 2]),
                                                y + step * stride_run);
        stages.handover.fill(step % 2);

        // Weights come from DRAM, so those of a whole unit get two steps to arrive.
        if (unit::nruns == 2 && step % 2 == 1 && step + 1 < 2 * span.k1) {
            load_x(step + 1);
        }
    }
    cp_async_wait_all();
}

template <ggml_type type, int ngroups>
__device__ __forceinline__ void add_piece(float (&sums)[ngroups][4],
                                          shared<type, ngroups> & stages,
                                          const piece_span &      span) {
    using unit    = mmq_batch_unit<type>;
    using grid    = mmq_batch_grid<type>;
    using decoder = mmq_batch_decoder<type>;

    if constexpr (grid::size > 0) {
        for (int i = mmq_batch_thread(); i < grid::size; i += NWORKERS) {
            stages.code_book[i] = grid::entry(i);
        }
    }
    stages.handover.sync_workers();

#        pragma unroll 1
    for (int k = span.k0; k < span.k1; ++k) {
        decoder             decoders[2];
        mmq_batch_row<type> rows[2];

#        pragma unroll
        for (int h = 0; h < 2; ++h) {
            const int  i      = (2 * k + h) / unit::nruns;
            const bool is_new = h % unit::nruns == 0;

            stages.handover.wait_until_full(mmq_batch_ring<2>{ h, (k - span.k0) & 1 });
            if (is_new) {
#        pragma unroll
                for (int r = 0; r < 2; ++r) {
                    rows[r] = { stages.x[i % 2] + 8 * threadIdx.y * unit::stride_pair, stages.code_book,
                                unit::of(span.mat, i), r };
                    decoders[r].begin(rows[r]);
                }
            }

            // The 4 mins of each row meet the 4 sums of each column.
            if constexpr (std::is_base_of_v<mmq_batch_k_scales, decoder>) {
                const auto min = [&](const int r) {
                    return MMQ_BATCH_Y_GAIN * (h == 0 ? decoders[r].mins.x : decoders[r].mins.y);
                };
#        pragma unroll
                for (int n = 0; n < ngroups; ++n) {
                    mmq_batch_mma_tf32(sums[n], min(0), min(1), stages.y[h][n].sums[threadIdx.x]);
                }
            }
            add_run(sums, decoders, rows, is_new ? 0 : 4, stages.y[h]);
            stages.handover.release(h);
        }
    }
}

// Calls f with shared memory as the type has it.
template <int ngroups, typename F>
__device__ __forceinline__ void with_type(const ggml_type type, shared_header<ngroups> & header, const F & f) {
    switch (type) {
#        define MMQ_WIDE_CASE(type, ...) \
            case type:                   \
                return f(static_cast<shared<type, ngroups> &>(header));
        MMQ_BATCH_QUANTIZED_TYPES(MMQ_WIDE_CASE)
#        undef MMQ_WIDE_CASE
        default:
            __trap();
    }
}

#    endif  // AMPERE_MMA_AVAILABLE

template <int ngroups> __launch_bounds__(NTHREADS, 1) __global__ void mul_mat_q_wide(const wide_args args) {
#    ifdef AMPERE_MMA_AVAILABLE
    extern __shared__ __align__(128) int4 mmq_batch_smem[];

    const schedule &    plan = args.plan;
    const mmq_batch_y & y    = args.product.y;

    const int  late   = int(blockIdx.x) - plan.nwhole();
    const int  piece  = late < 0 ? 0 : late / plan.ncut;
    const int  tile   = int(blockIdx.x) - piece * plan.ncut;
    const bool is_end = late < 0 || piece + 1 == plan.npieces;
    const int  k0     = piece * plan.nk / plan.npieces;
    const int  k1     = is_end ? plan.nk : (piece + 1) * plan.nk / plan.npieces;

    const int2               place = mmq_wide_row_and_col(tile, plan.nrow_tiles, plan.ncol_tiles, 4);
    const mmq_batch_matrix & mat   = args.product.matrices[args.product.matrix_of_block(place.x)];

    const int row0 = (place.x - mat.first_block) * MMQ_BATCH_TILE_ROWS;
    const int col0 = place.y * ngroups * MMQ_BATCH_GROUP_COLS;
    const int row  = row0 + mmq_batch_lane_row<1>(0);
    const int col  = 2 * (threadIdx.x % 4);

    float * out      = mat.dst.data + int64_t(col0 + col) * mat.nrows + row;
    int *   progress = args.progress + (tile - plan.nwhole());

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    auto &           header = *(shared_header<ngroups> *) mmq_batch_smem;
    const piece_span span   = { mat, k0, k1 };
    if (header.handover.begin_and_is_loader()) {
        const mmq_batch_tile x = { mat.x + int64_t(row0) * mat.stride_row, mat.nrows - row0 };
        with_type(mat.type, header, [&](auto & stages) {
            load_piece(stages, span, x, y.q8 + place.y * ngroups, plan.ncol_tiles * ngroups);
        });
        return;
    }

    float sums[ngroups][4] = {};
    if (piece > 0) {
        for (int ndone = 0; ndone < piece;) {
            asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(ndone) : "l"(progress) : "memory");
        }
#        pragma unroll
        for (int i = 0; i < 4 * ngroups; ++i) {
            const int j = i / 4 * MMQ_BATCH_GROUP_COLS + i % 2;
            const int r = i / 2 % 2;
            if (col0 + col + j < y.ncols && row + r < mat.nrows) {
                sums[i / 4][i % 4] = __ldcg(out + int64_t(j) * mat.nrows + r);
            }
        }
    }

    mmq_batch_norm_factors<NWORKERS>(header.factors, y, col0, ngroups * MMQ_BATCH_GROUP_COLS);
    with_type(mat.type, header, [&](auto & stages) { add_piece(sums, stages, span); });

#        pragma unroll
    for (int i = 0; i < 2 * ngroups; ++i) {
        const int   j      = i / 2 * MMQ_BATCH_GROUP_COLS + i % 2;
        const float factor = is_end ? header.factors[col + j] * (1.0f / MMQ_BATCH_Y_GAIN) : 1.0f;

        mmq_batch_store(out + int64_t(j) * mat.nrows, factor * sums[i / 2][i % 2], factor * sums[i / 2][2 + i % 2],
                        col0 + col + j < y.ncols ? mat.nrows - row : 0, mat.nrows % 2 == 0);
    }
    if (!is_end) {
        header.handover.sync_workers();
        if (mmq_batch_thread() == 0) {
            asm volatile("st.release.gpu.global.s32 [%0], %1;" : : "l"(progress), "r"(piece + 1) : "memory");
        }
    }
#    else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#    endif  // AMPERE_MMA_AVAILABLE
}

template <int ngroups> void launch(ggml_backend_cuda_context & ctx, const mmq_wide_product & wide, wide_args args) {
    const mmq_wide_y_int8 input(ctx, wide, ngroups);

    ggml_cuda_pool_alloc<int> progress(ctx.pool());
    if (args.plan.ncut > 0) {
        args.progress = progress.alloc(args.plan.ncut);
        CUDA_CHECK(cudaMemsetAsync(args.progress, 0, args.plan.ncut * sizeof(int), ctx.stream()));
    }
    args.product.y = input.y;

    const dim3 block_nums(args.plan.nwhole() + args.plan.ncut * args.plan.npieces);
    CUDA_SET_SHARED_MEMORY_LIMIT(mul_mat_q_wide<ngroups>, MMQ_BATCH_NBYTES_SHARED);
    ggml_cuda_kernel_launch(
        mul_mat_q_wide<ngroups>,
        { block_nums, dim3(WARP_SIZE, NTHREADS / WARP_SIZE), MMQ_BATCH_NBYTES_SHARED, ctx.stream() }, args);
}

}  // namespace

mmq_wide_y_int8::mmq_wide_y_int8(ggml_backend_cuda_context & ctx, const mmq_wide_product & product, const int ngroups) {
    y.nvalues = product.nvalues;
    y.ncols   = product.ncols;
    y.ngroups = ngroups;
    y.npasses = (y.ncols - 1) / (ngroups * MMQ_BATCH_GROUP_COLS) + 1;
    y.eps     = product.eps;
    y.q8      = q8.alloc(ctx.pool(), y.size<mmq_batch_y_q8>());
    if (product.input.op == MMQ_BATCH_OP_NORM || product.input.op == MMQ_BATCH_OP_ADD_NORM) {
        y.squares = squares.alloc(ctx.pool(), size_t(y.nvalues) / QK_K * y.ncols_padded());
    }
    mmq_batch_quantize(product.input, y, ctx.stream());
}

void mmq_wide_mul_int8(ggml_backend_cuda_context & ctx, const mmq_wide_product & wide) {
    wide_args args = {};

    int nrow_tiles = 0;
    for (int i = 0; i < wide.nmatrices; ++i) {
        mmq_batch_matrix & mat = args.product.matrices[args.product.nmatrices++];

        mat             = wide.matrices[i];
        mat.first_block = nrow_tiles;
        nrow_tiles += mat.ntiles();
    }

    const int  nsm  = ggml_cuda_info().devices[ctx.device].nsm;
    const auto plan = [&](const int ngroups) {
        return schedule::best(nrow_tiles, (wide.ncols - 1) / (ngroups * MMQ_BATCH_GROUP_COLS) + 1, wide.nvalues / QK_K,
                              nsm);
    };

    // A narrow tile takes 0.4 of a wide one's time.
    const bool is_narrow = 0.4f * plan(GROUPS_NARROW).time(nsm) < plan(GROUPS_WIDE).time(nsm);

    args.plan = plan(is_narrow ? GROUPS_NARROW : GROUPS_WIDE);
    (is_narrow ? launch<GROUPS_NARROW> : launch<GROUPS_WIDE>) (ctx, wide, args);
}

#endif  // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
