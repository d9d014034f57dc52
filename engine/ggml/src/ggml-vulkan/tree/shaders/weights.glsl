// A unit of 32 quantized weights as signed bytes. A lane takes a chunk of two units, which share their bytes in w.

#define DATA_A_IQ3_S
#include "../../vulkan-shaders/types.glsl"

// The factors are exact, being an F16 value times a small integer.
struct weights {
    uvec4 low, high;
    vec2  factors;  // the scale and the offset, or the scales of low and of high
};

const bool HAS_HALVES = TYPE == TYPE_Q3_K || TYPE == TYPE_Q6_K;
const bool HAS_OFFSET = TYPE == TYPE_Q4_0 || TYPE == TYPE_Q4_K || TYPE == TYPE_Q5_K;
const bool HAS_LEVELS = TYPE == TYPE_IQ4_NL || TYPE == TYPE_IQ4_XS;

layout(constant_id = 1) const uint LEVELS_0 = 0;  // IQ4's 16 levels
layout(constant_id = 2) const uint LEVELS_1 = 0;
layout(constant_id = 3) const uint LEVELS_2 = 0;
layout(constant_id = 4) const uint LEVELS_3 = 0;

// IQ3_S's grid; or for a byte, the levels of its nibbles in bytes 0 and 2
const uint N_TABLE = TYPE == TYPE_IQ3_S ? 512 : HAS_LEVELS ? 256 : 0;

shared uint table[N_TABLE > TABLE_ROOM ? N_TABLE : TABLE_ROOM];

void load_table() {
    const uvec4 levels = uvec4(LEVELS_0, LEVELS_1, LEVELS_2, LEVELS_3);

    if (N_TABLE > 0) {
        for (uint i = gl_LocalInvocationIndex; i < N_TABLE; i += gl_WorkGroupSize.x) {
            const uint low = levels[i % 16 / 4] >> i % 4 * 8 & 0xFF, high = levels[i / 64 % 4] >> i / 16 % 4 * 8 & 0xFF;

            table[i] = HAS_LEVELS ? low | high << 16 : iq3s_grid_const[i];
        }
        barrier();
    }
}

// Adds a unit to a sum. `first` and `second` are the sums over its halves; without such scales, `first` is that over all
// of it, and `second` that of the activations' codes.
float with_unit(float sum, vec2 factors, float first, float second, float y_scale) {
    precise float part = factors.x * first;
    if (HAS_HALVES || HAS_OFFSET) {
        part = fma(factors.y, second, part);
    }
    part = fma(part, y_scale, sum);
    return part;
}

uint unit_of(uint chunk, uint h) {
    return TYPE == TYPE_Q6_K ? chunk / 2 * 4 + chunk % 2 + 2 * h : 2 * chunk + h;
}

uvec4 bytes_minus(uvec4 codes, uint n) {
    return ((codes | 0x80808080u) - n * 0x01010101u) ^ 0x80808080u;
}

uint byte_of(uint word, uint i) {
    return word >> 8 * i & 0xFF;
}

void set_levels(inout weights x, uvec4 codes) {
    [[unroll]] for (uint i = 0; i < 4; ++i) {
        const uint a = table[byte_of(codes[i], 0)] | table[byte_of(codes[i], 1)] << 8;
        const uint b = table[byte_of(codes[i], 2)] | table[byte_of(codes[i], 3)] << 8;

        x.low[i]  = (a & 0xFFFF) | b << 16;
        x.high[i] = a >> 16 | (b & 0xFFFF0000u);
    }
}

weights load_small_block(uint row, uint unit) {
    const uint at = row + unit * (TYPE == TYPE_Q8_0 ? 34 : 18);

    weights x = weights(LOAD_16(w, at + 2), uvec4(0), vec2(1.0, -8.0) * half_of(LOAD_2(w, at)));
    if (TYPE == TYPE_Q8_0) {
        x.high = LOAD_16(w, at + 18);
    } else if (TYPE == TYPE_IQ4_NL) {
        set_levels(x, x.low);
    } else {
        x.high = x.low >> 4 & 0x0F0F0F0F;
        x.low  = x.low & 0x0F0F0F0F;
    }
    return x;
}

weights load_q4_q5_K(uint row, uint chunk, uint h) {
    const uint  at   = row / 16 + chunk / 4 * (TYPE == TYPE_Q4_K ? 9 : 11);
    const uint  qs   = at + (TYPE == TYPE_Q4_K ? 1 : 3) + chunk % 4 * 2;
    const uint  s    = chunk % 4 * 2 + h;
    const uvec4 head = w4[at];

    const uint scales = s < 4 ? head.y & 0x3F3F3F3F : (head.w & 0x0F0F0F0F) | (head.y >> 2 & 0x30303030);
    const uint mins   = s < 4 ? head.z & 0x3F3F3F3F : (head.w >> 4 & 0x0F0F0F0F) | (head.z >> 2 & 0x30303030);

    precise const vec2 factors = unpackHalf2x16(head.x) * vec2(byte_of(scales, s % 4), byte_of(mins, s % 4));

    weights x = weights(w4[qs] >> 4 * h & 0x0F0F0F0F, w4[qs + 1] >> 4 * h & 0x0F0F0F0F, vec2(factors.x, -factors.y));
    if (TYPE == TYPE_Q5_K) {
        x.low |= (w4[at + 1] >> s & 0x01010101) << 4;
        x.high |= (w4[at + 2] >> s & 0x01010101) << 4;
    }
    return x;
}

weights load_q6_K(uint row, uint chunk, uint h) {
    const uint at = row + chunk / 4 * 210;
    const uint ql = at + chunk % 4 * 32;
    const uint qh = at + 128 + chunk % 4 / 2 * 32;
    const uint t  = chunk % 2 + 2 * h;

    const uvec4 low  = (LOAD_16(w, ql) >> 4 * h & 0x0F0F0F0F) | (LOAD_16(w, qh) >> 2 * t & 0x03030303) << 4;
    const uvec4 high = (LOAD_16(w, ql + 16) >> 4 * h & 0x0F0F0F0F) | (LOAD_16(w, qh + 16) >> 2 * t & 0x03030303) << 4;
    const uint  two  = LOAD_2(w, at + 192 + 2 * (unit_of(chunk, h) % 8));

    return weights(bytes_minus(low, 32), bytes_minus(high, 32),
                   half_of(LOAD_2(w, at + 208)) * vec2(ivec2(two << 24, two << 16) >> 24));
}

weights load_q3_K(uint row, uint chunk, uint h) {
    const uint at = row + chunk / 4 * 110;
    const uint qs = at + 32 + chunk % 4 / 2 * 32;
    const uint s  = chunk % 4 * 2 + h;

    const uvec4 low  = (LOAD_16(w, qs) >> s % 4 * 2 & 0x03030303) | (LOAD_16(w, at) >> s & 0x01010101) << 2;
    const uvec4 high = (LOAD_16(w, qs + 16) >> s % 4 * 2 & 0x03030303) | (LOAD_16(w, at + 16) >> s & 0x01010101) << 2;
    const uint  two  = (LOAD_2(w, at + 96 + s % 4 * 2) >> s / 4 * 4 & 0x0F0F) |
                     (LOAD_2(w, at + 104 + s % 2 * 2) >> s / 2 * 2 & 0x0303) << 4;

    return weights(bytes_minus(low, 4), bytes_minus(high, 4),
                   half_of(LOAD_2(w, at + 108)) * vec2(ivec2(two & 0xFF, two >> 8) - 32));
}

weights load_iq4_xs(uint row, uint unit) {
    const uint at    = row / 4 + unit / 8 * 34;
    const uint s     = unit % 8;
    const uint qs    = at + 2 + 4 * s;
    const uint scale = (w[at + 1] >> 4 * s & 0xF) | (w[at] >> 16 + 2 * s & 3) << 4;

    weights x = weights(uvec4(0), uvec4(0), vec2(half_of(w[at]) * float(int(scale) - 32), 0.0));
    set_levels(x, uvec4(w[qs], w[qs + 1], w[qs + 2], w[qs + 3]));
    return x;
}

weights load_iq3_s(uint row, uint unit) {
    const uint  at      = row + unit / 8 * 110;
    const uint  s       = unit % 8;
    const uvec2 indices = uvec2(LOAD_4(w, at + 2 + 8 * s), LOAD_4(w, at + 6 + 8 * s));
    const uint  ninths  = byte_of(LOAD_2(w, at + 66 + s / 2 * 2), s % 2);
    const uint  signs   = LOAD_4(w, at + 74 + 4 * s);

    uvec4 codes[2];
    [[unroll]] for (uint i = 0; i < 8; ++i) {
        const uint sizes    = table[byte_of(indices[i / 4], i % 4) | (ninths >> i & 1) << 8];
        const uint negative = (signs >> 4 * i & 0xF) * 0x00204081 & 0x01010101;

        codes[i / 4][i % 4] = (sizes ^ negative * 0xFF) + negative;  // no size is 0, so nothing carries
    }

    const uint scale = 1 + 2 * (LOAD_4(w, at + 106) >> 4 * s & 0xF);

    return weights(codes[0], codes[1], vec2(half_of(LOAD_2(w, at)) * float(scale), 0.0));
}

weights load_weights(uint row, uint chunk, uint h) {
    if (TYPE == TYPE_Q4_K || TYPE == TYPE_Q5_K) {
        return load_q4_q5_K(row, chunk, h);
    }
    if (TYPE == TYPE_Q6_K) {
        return load_q6_K(row, chunk, h);
    }
    if (TYPE == TYPE_Q3_K) {
        return load_q3_K(row, chunk, h);
    }
    if (TYPE == TYPE_IQ4_XS) {
        return load_iq4_xs(row, 2 * chunk + h);
    }
    if (TYPE == TYPE_IQ3_S) {
        return load_iq3_s(row, 2 * chunk + h);
    }
    return load_small_block(row, 2 * chunk + h);
}
