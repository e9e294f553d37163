// Reads GGUF's quantised blocks from `source`. `row` is a row's byte offset, and `column` counts within the row.

layout(constant_id = 1) const uint GGUF_TYPE = 0;
layout(constant_id = 2) const uint BLOCK_COLUMNS = 32;
layout(constant_id = 3) const uint BLOCK_BYTES = 18;

const uint Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14;

// Four bytes from any offset: blocks are not aligned.
uint word_at(uint offset) {
    const uint shift = offset % 4 * 8, low = source.at[offset / 4];
    return shift == 0 ? low : low >> shift | source.at[offset / 4 + 1] << 32 - shift;
}

uint byte_at(uint offset) { return source.at[offset / 4] >> offset % 4 * 8 & 255; }

// By hand, because unpackHalf2x16 may flush subnormals and super-scales often are.
float half_at(uint offset) {
    const uint bits = word_at(offset) & 0xffff;
    if ((bits & 0x7c00) != 0) return unpackHalf2x16(bits).x;
    return ldexp(float(bits & 0x3ff), -24) * (bits >= 0x8000 ? -1 : 1);
}

uint block_start(uint row, uint column) { return row + column / BLOCK_COLUMNS * BLOCK_BYTES; }

uint nibbles_at(uint offset, uint which) { return word_at(offset) >> 4 * which & 0x0f0f0f0f; }
uint crumbs_at(uint offset, uint which) { return word_at(offset) >> 2 * which & 0x03030303; }
uint bits_at(uint offset, uint which) { return word_at(offset) >> which & 0x01010101; }

// The low four bits, one to a byte.
uint spread_bits(uint bits) { return (bits & 15) * 0x00204081 & 0x01010101; }

// The quants of four columns, a byte each.
uint block_quants(uint row, uint column) {
    const uint block = block_start(row, column), c = column % BLOCK_COLUMNS;
    switch (GGUF_TYPE) {
    case Q4_0: case Q4_1:
        return nibbles_at(block + BLOCK_BYTES - 16 + c % 16, c / 16);
    case Q5_0: case Q5_1:
        return nibbles_at(block + BLOCK_BYTES - 16 + c % 16, c / 16) | spread_bits(word_at(block + BLOCK_BYTES - 20) >> c) << 4;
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
    }
    return 0;
}

// The block's fp16 scale, and the minimum that is subtracted.
vec2 block_factors(uint row, uint column) {
    const uint block = block_start(row, column);
    switch (GGUF_TYPE) {
    case Q4_1: case Q5_1: return vec2(half_at(block), -half_at(block + 2));
    case Q2_K: return vec2(half_at(block + 80), half_at(block + 82));
    case Q3_K: case Q6_K: return vec2(half_at(block + BLOCK_BYTES - 2), 0);
    case Q4_K: case Q5_K: return vec2(half_at(block), half_at(block + 2));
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

// The two bytes of the scales plane for 32 columns.
uint block_codes(uint row, uint column) {
    const uint block = block_start(row, column), c = column % BLOCK_COLUMNS;
    switch (GGUF_TYPE) {
    case Q2_K: return word_at(block + c / 16) & 0xffff;
    case Q3_K: return q3_k_scale(block, c / 16) | q3_k_scale(block, c / 16 + 1) << 8;
    case Q4_K: case Q5_K: return q4_k_code(block, c / 32, 0) | q4_k_code(block, c / 32, 1) << 8;
    case Q6_K: return word_at(block + 192 + c / 16) & 0xffff ^ 0x8080;
    }
    return 0;
}
