#version 450

// What product-int.comp computes, with cooperative matrices of M x K weights and K x N activations.
//
// A subgroup is a lane, with ROWS x COLUMNS matrices of sums, and a workgroup is four lanes. It takes each four in turn;
// or with IN_PARTS only one, and product-join.comp adds them.

#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_int8 : require

#include "common.glsl"
#include "product.glsl"

layout(local_size_x_id = 5) in;

layout(constant_id = 6) const uint M         = 16;
layout(constant_id = 7) const uint N         = 16;
layout(constant_id = 8) const uint K         = 32;
layout(constant_id = 9) const uint ROWS      = 4;
layout(constant_id = 10) const uint COLUMNS  = 2;
layout(constant_id = 11) const bool IN_PARTS = false;

const uint TABLE_ROOM = 1;

#include "weights.glsl"

layout(binding = 1) restrict readonly buffer Y { uvec4 y[]; };

// Floats are held by their bits: only matrices of one type are sure to deal their elements out alike.
#define matrix_w coopmat<int8_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define matrix_y coopmat<int8_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define matrix   coopmat<int, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

const int BY_ROW    = gl_CooperativeMatrixLayoutRowMajor;
const int BY_COLUMN = gl_CooperativeMatrixLayoutColumnMajor;

const uint THREADS = gl_WorkGroupSize.x;
const uint HEIGHT  = ROWS * M;
const uint SLICES  = 32 / K;  // of a unit

// Where a matrix spans a unit, zeros between its halves give each a product of its own.
const bool HAS_GAP  = HAS_HALVES && K == 32;
const uint PRODUCTS = HAS_GAP ? 2 : SLICES;
const uint FACTORS  = HAS_HALVES || HAS_OFFSET ? 2 : 1;

// Places count 8 bytes. The padding spreads rows over the banks.
const uint UNIT   = HAS_GAP ? 6 : 4;
const uint STRIDE = 8 * UNIT + 2;
const uint HIGH   = HEIGHT / 2 + 2;  // a column of sums
const uint Y_UNIT = 5 * N;

// A step's four chunks. In the end, `codes` takes the lanes' sums.
shared uvec2 codes[HEIGHT * STRIDE > 4 * N * HIGH ? HEIGHT * STRIDE : 4 * N * HIGH];
shared int   factors[8 * FACTORS * (HEIGHT + 4)];
shared uvec2 ys[COLUMNS * 8 * Y_UNIT];

// of a thread
const uint N_CHUNKS = (4 * HEIGHT + THREADS - 1) / THREADS;
const uint N_YS     = (COLUMNS * 4 * Y_UNIT + THREADS - 1) / THREADS;
const uint N_TOTALS = (HEIGHT * N + THREADS - 1) / THREADS;

matrix sums[ROWS * COLUMNS];
float  totals[COLUMNS * N_TOTALS];

#define PUT(array, at, bytes) array[at] = (bytes).xy, array[(at) + 1] = (bytes).zw

uint factors_at(uint lane, uint h, uint i) {
    return ((i * 2 + h) * 4 + lane) * (HEIGHT + 4);
}

// Past the matrices' edges, threads repeat what is last.
void load_step(uint first_tile, uint first_chunk) {
    const uint n_chunks = p.n_values / 64;

    weights xs[N_CHUNKS * 2];
    uvec4   quads[N_YS];

    [[unroll]] for (uint i = 0; i < N_CHUNKS * 2; ++i) {
        const uint at  = gl_LocalInvocationIndex + i / 2 * THREADS;
        const uint row = min(gl_WorkGroupID.y * HEIGHT + at / 4, p.n_rows - 1);

        xs[i] = load_weights(p.w_first + row * p.stride_row, min(first_chunk + at % 4, n_chunks - 1), i % 2);
    }
    [[unroll]] for (uint i = 0; i < N_YS; ++i) {
        const uint at   = gl_LocalInvocationIndex + i * THREADS;
        const uint tile = min(first_tile + at / (4 * Y_UNIT), (p.n_columns - 1) / N);

        quads[i] = y[tile * n_chunks * Y_UNIT + min(first_chunk * Y_UNIT + at % (4 * Y_UNIT), n_chunks * Y_UNIT - 1)];
    }
    barrier();

    [[unroll]] for (uint i = 0; i < N_YS; ++i) {
        const uint at = gl_LocalInvocationIndex + i * THREADS;

        if (i + 1 < N_YS || at < COLUMNS * 4 * Y_UNIT) {
            PUT(ys, 2 * at, quads[i]);
        }
    }
    [[unroll]] for (uint i = 0; i < N_CHUNKS * 2; ++i) {
        const uint at    = gl_LocalInvocationIndex + i / 2 * THREADS;
        const uint first = at / 4 * STRIDE + (i % 2 * 4 + at % 4) * UNIT;

        if (4 * HEIGHT % THREADS == 0 || at < 4 * HEIGHT) {
            PUT(codes, first, xs[i].low);
            PUT(codes, first + UNIT - 2, xs[i].high);
            if (HAS_GAP) {
                PUT(codes, first + 2, uvec4(0));
            }
            [[unroll]] for (uint j = 0; j < FACTORS; ++j) {
                factors[factors_at(at % 4, i % 2, j) + at / 4] = floatBitsToInt(xs[i].factors[j]);
            }
        }
    }
    barrier();
}

// With a stride of 0, a matrix repeats one row or column.
void add_unit(uint lane, uint h) {
    matrix_y y_codes[COLUMNS * SLICES];
    matrix   y_scales[COLUMNS], y_sums[COLUMNS];

    [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
        const uint first = (8 * c + unit_of(lane, h)) * Y_UNIT;

        [[unroll]] for (uint s = 0; s < SLICES; ++s) {
            coopMatLoad(y_codes[c * SLICES + s], ys, first + s * K / 8, 4, BY_COLUMN);
        }
        coopMatLoad(y_scales[c], ys, first + 4 * N, 0, BY_ROW);
        coopMatLoad(y_sums[c], ys, first + 4 * N + N / 2, 0, BY_ROW);
    }

    [[unroll]] for (uint r = 0; r < ROWS; ++r) {
        matrix_w xs[PRODUCTS];
        matrix   fs[2];

        [[unroll]] for (uint i = 0; i < PRODUCTS; ++i) {
            coopMatLoad(xs[i], codes, r * M * STRIDE + (4 * h + lane) * UNIT + 4 * i / PRODUCTS, STRIDE, BY_ROW);
        }
        [[unroll]] for (uint i = 0; i < 2; ++i) {
            coopMatLoad(fs[i], factors, factors_at(lane, h, i % FACTORS) + r * M, 0, BY_COLUMN);
        }

        [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
            matrix first = matrix(0), second = matrix(0);

            [[unroll]] for (uint i = 0; i < PRODUCTS; ++i) {
                if (HAS_HALVES && 2 * i >= PRODUCTS) {
                    second = coopMatMulAdd(xs[i], y_codes[c * SLICES + i % SLICES], second);
                } else {
                    first = coopMatMulAdd(xs[i], y_codes[c * SLICES + i % SLICES], first);
                }
            }
            [[unroll]] for (uint e = 0; e < first.length(); ++e) {
                sums[r * COLUMNS + c][e] = floatBitsToInt(with_unit(
                    intBitsToFloat(sums[r * COLUMNS + c][e]), intBitsToFloat(ivec2(fs[0][e], fs[1][e])), float(first[e]),
                    HAS_HALVES ? float(second[e]) : intBitsToFloat(y_sums[c][e]), intBitsToFloat(y_scales[c][e])));
            }
        }
    }
}

void add_lanes() {
    [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
        barrier();
        [[unroll]] for (uint r = 0; r < ROWS; ++r) {
            coopMatStore(sums[r * COLUMNS + c], codes, gl_SubgroupID * N * HIGH + r * M / 2, HIGH, BY_COLUMN);
        }
        barrier();

        [[unroll]] for (uint i = 0; i < N_TOTALS; ++i) {
            const uint at = min(gl_LocalInvocationIndex + i * THREADS, HEIGHT * N - 1);

            precise float sum = 0.0;
            [[unroll]] for (uint lane = 0; lane < 4; ++lane) {
                sum += uintBitsToFloat(codes[(lane * N + at / HEIGHT) * HIGH + at % HEIGHT / 2][at % 2]);
            }
            sum += totals[c * N_TOTALS + i];
            totals[c * N_TOTALS + i] = sum;
        }
    }
}

void main() {
    load_table();

    // The parts of a row run side by side, as they share cache lines.
    const uint n_parts    = IN_PARTS ? p.n_lanes / 4 : 1;
    const uint part       = gl_WorkGroupID.x % n_parts;
    const uint first_tile = gl_WorkGroupID.x / n_parts * COLUMNS;
    const uint n_chunks   = p.n_values / 64;

    [[unroll]] for (uint i = 0; i < COLUMNS * N_TOTALS; ++i) {
        totals[i] = 0.0;
    }
    for (uint four = 0; four < (IN_PARTS ? 1 : p.n_lanes / 4); ++four) {
        [[unroll]] for (uint i = 0; i < ROWS * COLUMNS; ++i) {
            sums[i] = matrix(0);
        }
        for (uint chunk = 4 * (part + four); chunk < n_chunks; chunk += p.n_lanes) {
            load_step(first_tile, chunk);

            // Unrolled, this would take the registers of another workgroup.
            [[dont_unroll]] for (uint h = 0; h < 2 && chunk + gl_SubgroupID < n_chunks; ++h) {
                add_unit(gl_SubgroupID, h);
            }
        }
        add_lanes();
    }

    [[unroll]] for (uint i = 0; i < COLUMNS * N_TOTALS; ++i) {
        const uint at = gl_LocalInvocationIndex + i % N_TOTALS * THREADS;

        if (HEIGHT * N % THREADS == 0 || at < HEIGHT * N) {
            store(part, gl_WorkGroupID.y * HEIGHT + at % HEIGHT, (first_tile + i / N_TOTALS) * N + at / HEIGHT, totals[i]);
        }
    }
}
