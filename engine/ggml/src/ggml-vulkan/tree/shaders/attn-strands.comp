#version 450

// One strand of tree attention, for ROWS pairs of a node and a query head that share a head of the cache.
// Both operands of a product are F16 in shared memory, in slabs of 16 values, and the sums are F32.

#if HAS_COOPMAT
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#endif

#include "common.glsl"
#include "attn.glsl"

layout(constant_id = 1) const uint ROWS   = 16;
layout(constant_id = 2) const uint TYPE_K = TYPE_F16;
layout(constant_id = 3) const uint TYPE_V = TYPE_F16;

const uint THREADS = 128;
const uint N_OWN   = ROWS * D / 4 / THREADS;  // quads of the result that a thread holds
const uint LOWEST  = 0xFF7FFFFFu;             // the lowest finite float

layout(local_size_x = THREADS) in;

layout(binding = 1) readonly buffer Q { float q[]; };
layout(binding = 2) readonly buffer K { uint keys[]; };
layout(binding = 2) readonly buffer K4 { uvec4 keys4[]; };
layout(binding = 3) readonly buffer V { uint values[]; };
layout(binding = 3) readonly buffer V4 { uvec4 values4[]; };
layout(binding = 4) readonly buffer Cells { int cells[]; };
layout(binding = 5) readonly buffer Plan { int plan[]; };

shared uvec4 queries[D / 16 * ROWS * 2];
shared uvec4 tile[D / 16 * TILE * 2];  // keys, then values, and with cooperative matrices then the products
shared vec4  scores[ROWS * TILE / 4];  // and then their weights
shared uvec4 weights[ROWS * TILE / 8];
shared float factors[ROWS];  // of the sums so far; negative where the tile is not for that row
shared int   parents[MAX_NODES];

vec4 own[N_OWN];
float largest = uintBitsToFloat(LOWEST);
float total   = 0.0;

uvec2 halves(vec4 x) {
    return uvec2(packHalf2x16(x.xy), packHalf2x16(x.zw));
}

vec4 floats(uvec2 x) {
    return vec4(unpackHalf2x16(x.x), unpackHalf2x16(x.y));
}

uvec4 widened(uvec2 codes, float scale, float zero) {
    return uvec4(halves((signed_bytes(codes.x) - zero) * scale), halves((signed_bytes(codes.y) - zero) * scale));
}

// A thread takes blocks of 32 values of one key. A cell below 0 gives zeros.
#define STAGE(words, quads, type, first, cell)                                                            \
    [[unroll]] for (uint block0 = 0; block0 < D / 32; block0 += THREADS / TILE) {                         \
        const uint block = block0 + gl_LocalInvocationIndex / TILE;                                       \
        const uint at    = (first) + block * (type == TYPE_F16 ? 64 : type == TYPE_Q8_0 ? 34 : 18);       \
        if (block >= D / 32) {                                                                            \
            break;                                                                                        \
        }                                                                                                 \
        uvec4 parts[4] = uvec4[4](uvec4(0), uvec4(0), uvec4(0), uvec4(0));                                \
        if (cell >= 0 && type == TYPE_F16) {                                                              \
            parts = uvec4[4](quads[at / 16], quads[at / 16 + 1], quads[at / 16 + 2], quads[at / 16 + 3]); \
        } else if (cell >= 0) {                                                                           \
            const float scale = half_of(LOAD_2(words, at));                                               \
            const float zero  = type == TYPE_Q8_0 ? 0.0 : 8.0;                                            \
            const uvec4 codes = LOAD_16(words, at + 2);                                                   \
            const uvec4 low   = type == TYPE_Q8_0 ? codes : codes & 0x0F0F0F0F;                           \
            const uvec4 high  = type == TYPE_Q8_0 ? LOAD_16(words, at + 18) : codes >> 4 & 0x0F0F0F0F;    \
                                                                                                          \
            parts = uvec4[4](widened(low.xy, scale, zero), widened(low.zw, scale, zero),                  \
                             widened(high.xy, scale, zero), widened(high.zw, scale, zero));               \
        }                                                                                                 \
        [[unroll]] for (uint i = 0; i < 4; ++i) {                                                         \
            tile[((2 * block + i / 2) * TILE + gl_LocalInvocationIndex % TILE) * 2 + i % 2] = parts[i];   \
        }                                                                                                 \
    }

uint own_row(uint i) {
    return (i * THREADS + gl_LocalInvocationIndex) / (D / 4);
}

#if HAS_COOPMAT

#define MATRIX(type, use) coopmat<type, gl_ScopeSubgroup, 16, 16, use>

void score() {
    for (uint half_tile = gl_SubgroupID; half_tile < 2; half_tile += gl_NumSubgroups) {
        MATRIX(float, gl_MatrixUseAccumulator) sum = MATRIX(float, gl_MatrixUseAccumulator)(0.0);

        [[unroll]] for (uint slab = 0; slab < D / 16; ++slab) {
            MATRIX(float16_t, gl_MatrixUseA) a;
            MATRIX(float16_t, gl_MatrixUseB) b;

            coopMatLoad(a, queries, slab * ROWS * 2, 2, gl_CooperativeMatrixLayoutRowMajor);
            coopMatLoad(b, tile, (slab * TILE + 16 * half_tile) * 2, 2, gl_CooperativeMatrixLayoutColumnMajor);
            sum = coopMatMulAdd(a, b, sum);
        }
        coopMatStore(sum, scores, 4 * half_tile, TILE / 4, gl_CooperativeMatrixLayoutRowMajor);
    }
}

// A slab's products take the place of its values.
void weigh(out vec4 products[N_OWN]) {
    MATRIX(float16_t, gl_MatrixUseA) a0, a1;

    coopMatLoad(a0, weights, 0, TILE / 8, gl_CooperativeMatrixLayoutRowMajor);
    coopMatLoad(a1, weights, 2, TILE / 8, gl_CooperativeMatrixLayoutRowMajor);

    for (uint slab = gl_SubgroupID; slab < D / 16; slab += gl_NumSubgroups) {
        MATRIX(float16_t, gl_MatrixUseB) b0, b1;

        coopMatLoad(b0, tile, slab * TILE * 2, 2, gl_CooperativeMatrixLayoutRowMajor);
        coopMatLoad(b1, tile, slab * TILE * 2 + 32, 2, gl_CooperativeMatrixLayoutRowMajor);

        const MATRIX(float, gl_MatrixUseAccumulator) sum =
            coopMatMulAdd(a1, b1, coopMatMulAdd(a0, b0, MATRIX(float, gl_MatrixUseAccumulator)(0.0)));

        subgroupBarrier();
        coopMatStore(sum, tile, slab * TILE * 2, 4, gl_CooperativeMatrixLayoutRowMajor);
    }
    barrier();

    const uint quad = gl_LocalInvocationIndex % (D / 4);
    [[unroll]] for (uint i = 0; i < N_OWN; ++i) {
        products[i] = uintBitsToFloat(tile[quad / 4 * TILE * 2 + own_row(i) * 4 + quad % 4]);
    }
}

#else

void score() {
    const uint key  = gl_LocalInvocationIndex % TILE;
    const uint row0 = gl_LocalInvocationIndex / TILE * (ROWS / 4);

    float sum[ROWS / 4];
    [[unroll]] for (uint r = 0; r < ROWS / 4; ++r) {
        sum[r] = 0.0;
    }
    for (uint i = 0; i < D / 8; ++i) {
        const uvec4 k = tile[(i / 2 * TILE + key) * 2 + i % 2];

        [[unroll]] for (uint r = 0; r < ROWS / 4; ++r) {
            const uvec4 query = queries[(i / 2 * ROWS + row0 + r) * 2 + i % 2];

            sum[r] = dot_onto(dot_onto(sum[r], floats(query.xy), floats(k.xy)), floats(query.zw), floats(k.zw));
        }
    }
    [[unroll]] for (uint r = 0; r < ROWS / 4; ++r) {
        const vec4 four = vec4(sum[r], subgroupShuffleXor(sum[r], 1), subgroupShuffleXor(sum[r], 2), subgroupShuffleXor(sum[r], 3));

        if (key % 4 == 0) {
            scores[((row0 + r) * TILE + key) / 4] = four;
        }
    }
}

void weigh(out vec4 products[N_OWN]) {
    const uint quad = gl_LocalInvocationIndex % (D / 4);

    precise vec4 sum[N_OWN];
    [[unroll]] for (uint i = 0; i < N_OWN; ++i) {
        sum[i] = vec4(0.0);
    }
    for (uint key0 = 0; key0 < TILE; key0 += 4) {
        vec4 v[4];
        [[unroll]] for (uint j = 0; j < 4; ++j) {
            const uvec4 eight = tile[(quad / 4 * TILE + key0 + j) * 2 + quad / 2 % 2];

            v[j] = floats(quad % 2 == 0 ? eight.xy : eight.zw);
        }
        [[unroll]] for (uint i = 0; i < N_OWN; ++i) {
            const vec4 weight = scores[(own_row(i) * TILE + key0) / 4];

            [[unroll]] for (uint j = 0; j < 4; ++j) {
                sum[i] = fma(vec4(weight[j]), v[j], sum[i]);
            }
        }
    }
    [[unroll]] for (uint i = 0; i < N_OWN; ++i) {
        products[i] = sum[i];
    }
}

#endif

// Adds a tile of n_keys keys to the rows from `begin` to `end`. This thread's key is in that cell.
void attend(int cell, uint n_keys, int begin, int end) {
    const uint thread = gl_LocalInvocationIndex;

    barrier();
    STAGE(keys, keys4, TYPE_K, p.k_first + gl_WorkGroupID.y * p.k_head + cell * p.k_cell, cell)
    barrier();
    score();
    barrier();
    STAGE(values, values4, TYPE_V, p.v_first + gl_WorkGroupID.y * p.v_head + cell * p.v_cell, cell)

    // eight lanes for each row
    const int   row     = int(thread / 8);
    const bool  is_for  = row >= begin && row < end && row < ROWS;
    const bvec4 is_seen = lessThan(thread % 8 * 4 + uvec4(0, 1, 2, 3), uvec4(is_for ? n_keys : 0));

    precise const vec4  score   = mix(vec4(uintBitsToFloat(LOWEST)), scores[thread % (ROWS * 8)] * p.scale, is_seen);
    precise const float top     = max(largest, max_of_8(max(max(score.x, score.y), max(score.z, score.w))));
    precise const float factor  = top == largest ? 1.0 : exp(max(largest - top, -100.0));
    const uvec2         rounded = halves(mix(vec4(0.0), exp(score - top), is_seen));
    const vec4          weight  = floats(rounded);

    precise const float new_total = fma(total, factor, sum_of_8(dot_onto(0.0, weight, vec4(1.0))));

    total   = new_total;
    largest = top;

    const uvec2 next = subgroupShuffleXor(rounded, 1);
    if (row < ROWS) {
        scores[thread] = weight;
        if (thread % 2 == 0) {
            weights[thread / 2] = uvec4(rounded, next);
        }
        if (thread % 8 == 0) {
            factors[row] = is_for ? factor : -1.0;
        }
    }
    barrier();

    vec4 products[N_OWN];
    weigh(products);
    [[unroll]] for (uint i = 0; i < N_OWN; ++i) {
        const float        keep = factors[own_row(i)];
        precise const vec4 sum  = fma(own[i], vec4(keep), products[i]);

        own[i] = keep < 0.0 ? own[i] : sum;
    }
}

void main() {
    const uint thread = gl_LocalInvocationIndex;
    const uint strand = gl_WorkGroupID.z;

    uint tree = 0;
    uint row0 = gl_WorkGroupID.x * ROWS;  // among the tree's
    for (; tree < p.n_trees; ++tree) {
        const uint padded = (plan[p.plan_first + 3 * tree + 1] * p.group + ROWS - 1) / ROWS * ROWS;
        if (row0 < padded) {
            break;
        }
        row0 -= padded;
    }
    if (tree == p.n_trees) {
        return;
    }

    const uint root      = plan[p.plan_first + 3 * tree];
    const uint n_nodes   = plan[p.plan_first + 3 * tree + 1];
    const uint n_context = plan[p.plan_first + 3 * tree + 2];
    const uint n_rows    = min(ROWS, n_nodes * p.group - row0);
    const uint list      = p.cells_first + tree * p.n_keys_max;
    const uint head0     = gl_WorkGroupID.y * p.group;

    [[unroll]] for (uint i = 0; i < N_OWN; ++i) {
        own[i] = vec4(0.0);
    }

    if (strand * TILE < n_context + n_nodes) {
        for (uint i = thread; i < n_nodes; i += THREADS) {
            parents[i] = plan[p.plan_first + 3 * p.n_trees + root + i];
        }
        for (uint i = thread; i < ROWS * D / 8; i += THREADS) {
            const uint row   = i / (D / 8);
            const uint eight = i % (D / 8);
            const uint pair  = row0 + min(row, n_rows - 1);
            const uint at    = p.q_first + (root + pair / p.group) * p.q_token + (head0 + pair % p.group) * p.q_head + 8 * eight;

            queries[(eight / 2 * ROWS + row) * 2 + eight % 2] = uvec4(halves(vec4(q[at], q[at + 1], q[at + 2], q[at + 3])),
                                                                     halves(vec4(q[at + 4], q[at + 5], q[at + 6], q[at + 7])));
        }
        barrier();
    }

    // A tile of the context is for all rows. One that reaches the tree is another for each node.
    for (uint start = strand * TILE; start < n_context + n_nodes; start += STRANDS * TILE) {
        const bool is_common = start + TILE <= n_context;
        const uint position  = start + thread % TILE;
        const uint last      = (row0 + (is_common ? 0 : n_rows - 1)) / p.group;

        for (uint node = row0 / p.group; node <= last; ++node) {
            uint n_keys = n_context + 1;
            uint key    = position;

            if (!is_common) {
                for (int up = parents[node]; up >= 0; up = parents[up]) {
                    ++n_keys;
                }
                if (position >= n_context) {
                    int up = int(node);
                    for (uint i = position + 1; i < n_keys; ++i) {
                        up = parents[up];
                    }
                    key = n_context + up;
                }
            }
            if (start < n_keys) {
                const int begin = is_common ? 0 : int(node * p.group) - int(row0);

                attend(position < n_keys ? cells[list + key] : -1, n_keys - start, begin, begin + int(is_common ? ROWS : p.group));
            }
        }
    }

    if (thread % 8 == 0 && thread / 8 < n_rows) {
        const uint pair = row0 + thread / 8;

        totals[totals_of((root + pair / p.group) * p.n_heads + head0 + pair % p.group) + strand] = vec2(largest, total);
    }
    [[unroll]] for (uint i = 0; i < N_OWN; ++i) {
        const uint pair = row0 + own_row(i);
        const uint row  = (root + pair / p.group) * p.n_heads + head0 + pair % p.group;

        if (own_row(i) < n_rows && strand * TILE < n_context + n_nodes) {
            sums[(row * STRANDS + strand) * (D / 4) + thread % (D / 4)] = own[i];
        }
    }
}
