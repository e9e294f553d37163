// Reads GGUF's quantised blocks from `source`. `row` is a row's byte offset, and `column` counts within the row.

layout(constant_id = 1) const uint GGUF_TYPE = 0;
layout(constant_id = 2) const uint BLOCK_COLUMNS = 32;
layout(constant_id = 3) const uint BLOCK_BYTES = 18;

const uint Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14;
const uint IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23;
const uint IQ1_M = 29, MXFP4 = 39;

// Four bytes from any offset: blocks are not aligned.
uint word_at(uint offset) {
    const uint shift = offset % 4 * 8, low = source.at[offset / 4];
    return shift == 0 ? low : low >> shift | source.at[offset / 4 + 1] << 32 - shift;
}

uint byte_at(uint offset) { return source.at[offset / 4] >> offset % 4 * 8 & 255; }

// By hand, because unpackHalf2x16 may flush subnormals and super-scales often are.
float half_value(uint bits) {
    if ((bits & 0x7c00) != 0) return unpackHalf2x16(bits).x;
    return ldexp(float(bits & 0x3ff), -24) * (bits >= 0x8000 ? -1 : 1);
}

float half_at(uint offset) { return half_value(word_at(offset) & 0xffff); }

uint block_start(uint row, uint column) { return row + column / BLOCK_COLUMNS * BLOCK_BYTES; }

uint nibbles_at(uint offset, uint which) { return word_at(offset) >> 4 * which & 0x0f0f0f0f; }
uint crumbs_at(uint offset, uint which) { return word_at(offset) >> 2 * which & 0x03030303; }
uint bits_at(uint offset, uint which) { return word_at(offset) >> which & 0x01010101; }

// The low four bits, one to a byte.
uint spread_bits(uint bits) { return (bits & 15) * 0x00204081 & 0x01010101; }

// Of eight signs, files keep seven: the last makes their parity even.
uint eight_signs(uint seven) { return seven & 127 | bitCount(seven & 127) % 2 << 7; }

// The quants of four columns, a byte each; or their signs, where a codebook has the magnitudes.
uint block_quants(uint row, uint column) {
    const uint block = block_start(row, column), c = column % BLOCK_COLUMNS;
    switch (GGUF_TYPE) {
    case Q4_0: case Q4_1: case IQ4_NL: case MXFP4:
        return nibbles_at(block + BLOCK_BYTES - 16 + c % 16, c / 16);
    case Q5_0: case Q5_1:
        return nibbles_at(block + BLOCK_BYTES - 16 + c % 16, c / 16) |
               spread_bits(word_at(block + BLOCK_BYTES - 20) >> c) << 4;
    case Q8_0:
        return word_at(block + 2 + c);
    case Q2_K:
        return crumbs_at(block + 16 + c / 128 * 32 + c % 32, c % 128 / 32);
    case Q3_K:
        return crumbs_at(block + 32 + c / 128 * 32 + c % 32, c % 128 / 32) | bits_at(block + c % 32, c / 32) << 2;
    case Q4_K:
        return nibbles_at(block + 16 + c / 64 * 32 + c % 32, c % 64 / 32);
    case Q5_K:
        return nibbles_at(block + 48 + c / 64 * 32 + c % 32, c % 64 / 32) | bits_at(block + 16 + c % 32, c / 32) << 4;
    case Q6_K:
        return nibbles_at(block + c / 128 * 64 + c % 64, c % 128 / 64)
             | crumbs_at(block + 128 + c / 128 * 32 + c % 32, c % 128 / 32) << 4;
    case IQ4_XS:
        return nibbles_at(block + 8 + c / 32 * 16 + c % 16, c % 32 / 16);
    case IQ3_S: case IQ2_S:
        return spread_bits(byte_at(block + (GGUF_TYPE == IQ3_S ? 74 : 34) + c / 8) >> c % 8);
    case IQ3_XXS:
        return spread_bits(eight_signs(word_at(block + 66 + c / 32 * 4) >> c % 32 / 8 * 7) >> c % 8);
    case IQ2_XS:
        return spread_bits(eight_signs(byte_at(block + 3 + c / 8 * 2) >> 1) >> c % 8);
    case IQ2_XXS:
        return spread_bits(eight_signs(word_at(block + 6 + c / 32 * 8) >> c % 32 / 8 * 7) >> c % 8);
    }
    return 0;
}

// The low byte of the codebook index that covers a column.
uint block_index(uint row, uint column) {
    const uint block = block_start(row, column), c = column % BLOCK_COLUMNS;
    switch (GGUF_TYPE) {
    case IQ3_XXS: case IQ3_S: return byte_at(block + 2 + c / 4);
    case IQ2_XXS: return byte_at(block + 2 + c / 32 * 8 + c % 32 / 8);
    case IQ2_XS: return byte_at(block + 2 + c / 8 * 2);
    case IQ2_S: case IQ1_S: return byte_at(block + 2 + c / 8);
    case IQ1_M: return byte_at(block + c / 8);
    }
    return 0;
}

// The field of the highs plane for 32 columns.
uint block_highs(uint row, uint column) {
    const uint block = block_start(row, column), group = column % BLOCK_COLUMNS / 32;
    uint ninth_bits = 0;
    switch (GGUF_TYPE) {
    case IQ3_S: case IQ2_S: return byte_at(block + 66 + group);
    case IQ1_S: case IQ1_M: return word_at(block + (GGUF_TYPE == IQ1_S ? 34 : 32) + group * 2) & 0xffff;
    case IQ2_XS: UNROLL(i, 4) ninth_bits |= (byte_at(block + 3 + group * 8 + i * 2) & 1) << i;
    }
    return ninth_bits;
}

// It is spread over the top nibbles of the block's last four 16-bit words.
float iq1_m_scale(uint block) {
    uint bits = 0;
    UNROLL(i, 4) bits |= byte_at(block + 49 + 2 * i) >> 4 << 4 * i;
    return half_value(bits);
}

// The block's fp16 scale, and the minimum that is subtracted.
vec2 block_factors(uint row, uint column) {
    const uint block = block_start(row, column);
    switch (GGUF_TYPE) {
    case Q4_1: case Q5_1: return vec2(half_at(block), -half_at(block + 2));
    case Q2_K: return vec2(half_at(block + 80), half_at(block + 82));
    case Q3_K: case Q6_K: return vec2(half_at(block + BLOCK_BYTES - 2), 0);
    case Q4_K: case Q5_K: return vec2(half_at(block), half_at(block + 2));
    // These are shrunk as far as their codebooks and scales were enlarged to make whole numbers.
    case MXFP4: return vec2(uintBitsToFloat(byte_at(block) << 23) / 2, 0);
    case IQ3_XXS: return vec2(half_at(block) / 4, 0);
    case IQ2_XXS: case IQ2_XS: case IQ2_S: case IQ1_S: return vec2(half_at(block) / 8, 0);
    case IQ1_M: return vec2(iq1_m_scale(block) / 8, 0);
    }
    return vec2(half_at(block), 0);
}

uint q3_k_scale(uint block, uint group) {
    const uint low = byte_at(block + 96 + group % 8) >> group / 8 * 4 & 15;
    return (low | (byte_at(block + 104 + group % 4) >> group / 4 * 2 & 3) << 4) + 128 - 32;
}

// `which` is 0 for the scale and 1 for the minimum: eight of each, six bits wide, in twelve bytes.
uint q4_k_code(uint block, uint group, uint which) {
    const uint early = byte_at(block + 4 + which * 4 + group % 4);
    return group < 4 ? early & 63 : byte_at(block + 8 + group) >> 4 * which & 15 | early >> 6 << 4;
}

uint iq4_xs_scale(uint block, uint group) {
    return (word_at(block + 4) >> 4 * group & 15 | (word_at(block + 2) >> 2 * group & 3) << 4) + 128 - 32;
}

uint two_nibbles(uint triples) { return triples & 7 | triples << 1 & 0x70; }

// The field of the scales plane for 32 columns.
uint block_codes(uint row, uint column) {
    const uint block = block_start(row, column), c = column % BLOCK_COLUMNS;
    switch (GGUF_TYPE) {
    case Q2_K: return word_at(block + c / 16) & 0xffff;
    case Q3_K: return q3_k_scale(block, c / 16) | q3_k_scale(block, c / 16 + 1) << 8;
    case Q4_K: case Q5_K: return q4_k_code(block, c / 32, 0) | q4_k_code(block, c / 32, 1) << 8;
    case Q6_K: return word_at(block + 192 + c / 16) & 0xffff ^ 0x8080;
    case IQ4_XS: return iq4_xs_scale(block, c / 32) * 0x0101;
    case IQ3_S: return word_at(block + 106) >> c / 32 * 4 & 15;
    case IQ3_XXS: return byte_at(block + 69 + c / 32 * 4) >> 4;
    case IQ2_XS: case IQ2_S: return byte_at(block + BLOCK_BYTES - 8 + c / 32);
    case IQ2_XXS: return byte_at(block + 9 + c / 32 * 8) >> 4;
    case IQ1_M: return two_nibbles(word_at(block + 48 + c / 64 * 2) >> c / 32 % 2 * 6);
    }
    return 0;
}
