// For the products in which a thread is a lane, with ROWS rows and COLUMNS columns of its own.

layout(constant_id = 5) const uint LANES       = 16;
layout(constant_id = 6) const uint ROWS        = 4;
layout(constant_id = 7) const uint COLUMNS     = 4;
layout(constant_id = 8) const bool HAS_EXPERTS = false;  // then a column is a pair of a token and an expert

const uint THREADS = 128;

layout(local_size_x = THREADS) in;

const uint TEAMS = THREADS / LANES;
const uint BATCH = 4;  // columns whose sums are in shared memory at once

shared float parts[BATCH * ROWS * TEAMS * (LANES + 1)];

float sums[ROWS * COLUMNS];

uint row_at[ROWS];        // in w
uint y_column[COLUMNS];

uint first_row() {
    return gl_WorkGroupID.y * TEAMS * ROWS;
}

// Past the matrix's edge, threads repeat its last row or column.
void begin_product() {
    const uint pair   = gl_WorkGroupID.x;
    const uint expert = HAS_EXPERTS ? extra[p.extra_first + pair / p.n_used * p.stride_ids + pair % p.n_used] : 0;

    [[unroll]] for (uint r = 0; r < ROWS; ++r) {
        const uint row = min(first_row() + gl_LocalInvocationIndex / LANES * ROWS + r, p.n_rows - 1);

        row_at[r] = p.w_first + expert * p.stride_expert + row * p.stride_row;
        [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
            sums[c * ROWS + r] = 0.0;
        }
    }
    [[unroll]] for (uint c = 0; c < COLUMNS; ++c) {
        y_column[c] = HAS_EXPERTS ? pair / p.n_used * p.n_inner + pair % p.n_used % p.n_inner :
                                    min(gl_WorkGroupID.x * COLUMNS + c, p.n_columns - 1);
    }
}

void end_product() {
    const uint thread = gl_LocalInvocationIndex;

    [[unroll]] for (uint c0 = 0; c0 < COLUMNS; c0 += BATCH) {
        if (c0 > 0) {
            barrier();
        }
        [[unroll]] for (uint c = c0; c < min(c0 + BATCH, COLUMNS); ++c) {
            [[unroll]] for (uint r = 0; r < ROWS; ++r) {
                parts[(((c - c0) * TEAMS + thread / LANES) * ROWS + r) * (LANES + 1) + thread % LANES] = sums[c * ROWS + r];
            }
        }
        barrier();

        for (uint i = thread; i < min(BATCH, COLUMNS - c0) * TEAMS * ROWS; i += THREADS) {
            const uint row    = first_row() + i % (TEAMS * ROWS);
            const uint column = gl_WorkGroupID.x * COLUMNS + c0 + i / (TEAMS * ROWS);

            precise float sum = 0.0;
            [[unroll]] for (uint lane = 0; lane < LANES; lane += 4) {
                const uint at = i * (LANES + 1) + lane;

                sum += parts[at] + parts[at + 1] + parts[at + 2] + parts[at + 3];
            }
            store(0, row, column, sum);
        }
    }
}
