#version 460
// Rewrites rows of GGUF blocks as tiles, losing nothing. One workgroup per tile.
#include "common.glsl"
#include "tile_layout.glsl"

layout(push_constant) uniform Arguments {
    ReadWords source;
    Chunks target;
    ReadChunks codebook;
    uint first_row;  // of the first tile, among the source's rows
    uint rows, depth, row_bytes;
    uint tile_stride;             // 2 where another matrix's tiles lie between these
    uint head_size, rotary_size;  // if set, row i of each head is moved next to row i + rotary_size / 2
};

#include "gguf_blocks.glsl"

shared uint largest_scale[16];  // per row, as float bits

uint source_row(uint tile_row) {
    const uint row = first_row + gl_WorkGroupID.x * 16 + tile_row;
    if (rotary_size == 0 || row % head_size >= rotary_size) return row;
    return row - row % head_size + row % head_size / 2 + row % 2 * (rotary_size / 2);
}

bool present(uint tile_row, uint column) { return source_row(tile_row) < rows && column < depth; }

uint row_start(uint tile_row) { return source_row(tile_row) * row_bytes; }

// The fp16 scale and minimum that apply at a column, be they supers or not.
vec2 half_factors(uint tile_row, uint column) {
    return present(tile_row, column) ? block_factors(row_start(tile_row), column) : vec2(0);
}

// Scales are brought to just under this power of two, so that times their largest code they still fit fp16.
const int SCALE_CEILING = SCALING == ODD_NIBBLE ? 11 : HAS_SUPERS ? 9 : 15;

int row_exponent(uint tile_row) {
    return largest_scale[tile_row] == 0 ? 0 : min(SCALE_CEILING + 126 - int(largest_scale[tile_row] >> 23), 126);
}

void find_largest_scales() {
    if (THREAD < 16) largest_scale[THREAD] = 0;
    barrier();
    const uint span = HAS_SUPERS ? 256 : 32;
    float largest = 0;
    for (uint column = THREAD / 16 * span; column < depth; column += WORKGROUP / 16 * span) {
        const vec2 sizes = abs(half_factors(THREAD % 16, column));
        largest = max(largest, max(sizes.x, ldexp(sizes.y, SCALE_CEILING - 15)));
    }
    atomicMax(largest_scale[THREAD % 16], floatBitsToUint(largest));
    barrier();
}

void write_floats(uint tile, uint step, uint lane) {
    UNROLL(chunk, CELL_CHUNKS) {
        const uint per_row = CELL_CHUNKS / 2, tile_row = lane / 4 * 2 + chunk / per_row;
        uvec4 words;
        UNROLL(word, 4) {
            const uint column = step * 64 + lane % 4 * 16 + (chunk % per_row * 4 + word) * 32 / QUANT_BITS;
            words[word] = present(tile_row, column) ? word_at(row_start(tile_row) + column * (QUANT_BITS / 8)) : 0;
            if (QUANT_BITS == 16 && column + 1 == depth) words[word] &= 0xffff;
        }
        target.at[tile * (TILE_BYTES / 16) + chunk_index(step, chunk, lane)] = words;
    }
}

uint tiny_floats(uint bytes, uint quad) {
    uint word = 0;
    UNROLL(pair, 2) {
        word |= (bytes >> 8 * pair & 0x00070007) << tiny_magnitude_shift(quad, pair);
        word |= (bytes >> 8 * pair + 3 & 0x00010001) << tiny_sign_shift(quad, pair);
    }
    return word;
}

void write_quants(uint tile, uint step, uint lane) {
    uvec4 chunks[2] = {uvec4(0), uvec4(0)};
    uvec2 crumbs = uvec2(0);
    uint bits = 0;
    UNROLL(row, 2) UNROLL(quad, 4) {
        const uint tile_row = lane / 4 * 2 + row, column = step * 64 + lane % 4 * 16 + quad * 4;
        const uint in_order = present(tile_row, column) ? block_quants(row_start(tile_row), column) : 0;
        const uint bytes = in_order & 0xff0000ff | in_order >> 8 & 0xff00 | in_order << 8 & 0xff0000;
        if (HAS_CODEBOOK) {
            const uint index = present(tile_row, column) ? block_index(row_start(tile_row), column) : 0;
            const uint signs = bytes << bit_shift(row, quad), octet_index = index << 16 * row + quad / 2 * 8;
            const uint pairs = in_order | in_order >> 4;
            const uint paired = (pairs & 255 | pairs >> 8 & 0xff00) << quad % 2 * 16;
            if (QUANT_BITS == 4) chunks[0][row * 2 + quad / 2] |= TINY_FLOATS ? tiny_floats(bytes, quad) : paired;
            if (QUANT_BITS == 3) crumbs[row] |= index << 8 * quad;
            if (QUANT_BITS == 2) crumbs |= uvec2(octet_index, signs);
            bits |= QUANT_BITS == 1 ? octet_index : signs;
            continue;
        }
        if (QUANT_BITS == 8) chunks[row][quad] = bytes;
        if (HAS_NIBBLES) chunks[0][quad] |= (bytes & 0x0f0f0f0f) << 4 * row;
        if (HAS_CRUMBS) crumbs[quad / 2] |= (bytes >> (HAS_NIBBLES ? 4 : 0) & 0x03030303) << crumb_shift(row, quad);
        if (HAS_BITS) bits |= (bytes >> QUANT_BITS - 1 & 0x01010101) << bit_shift(row, quad);
    }
    UNROLL(chunk, CELL_CHUNKS) target.at[tile * (TILE_BYTES / 16) + chunk_index(step, chunk, lane)] = chunks[chunk];
    if (HAS_CRUMBS) WordPairs(target).at[tile * (TILE_BYTES / 8) + crumbs_index(step, lane)] = crumbs;
    if (HAS_BITS) Words(target).at[tile * (TILE_BYTES / 4) + bits_index(step, lane)] = bits;
}

// One of the `width` words that a step has in a plane of narrow fields.
uint narrow_fields(bool highs, uint width, uint step, uint word) {
    uint fields = 0;
    for (uint shift = 0; shift < 32; shift += width) {
        const uint field = (word * 32 + shift) / width, tile_row = field / 4 * 2 + field % 2;
        const uint row = row_start(tile_row), column = step * 64 + field / 2 % 2 * 32;
        if (present(tile_row, column)) fields |= (highs ? block_highs(row, column) : block_codes(row, column)) << shift;
    }
    return fields;
}

void write_codebook_fields(uint tile, uint step, uint lane) {
    const uint at = tile * (TILE_BYTES / 4) + lane;
    if (lane < HIGH_BITS) Words(target).at[at + highs_index(step, 0)] = narrow_fields(true, HIGH_BITS, step, lane);
    if (SCALING == ODD_NIBBLE && lane < SCALE_BITS) {
        Words(target).at[at + scales_index(step, 0)] = narrow_fields(false, SCALE_BITS, step, lane);
    }
    if (step + lane == 0) Addresses(target).at[tile * (TILE_BYTES / 8) + CODEBOOK_INDEX] = codebook;
}

// For this lane and the next.
void write_scales(uint tile, uint step, uint lane) {
    const uint column = step * 64 + lane % 4 * 16, first_word = tile * (TILE_BYTES / 4);
    vec2 scales, minimums;
    uint codes = 0;
    UNROLL(row, 2) {
        const uint tile_row = lane / 4 * 2 + row;
        const vec2 factors = ldexp(half_factors(tile_row, column), ivec2(row_exponent(tile_row)));
        scales[row] = factors.x;
        minimums[row] = factors.y;
        if (HAS_SUPERS && present(tile_row, column)) codes |= block_codes(row_start(tile_row), column) << 16 * row;
    }
    const uvec2 halves = uvec2(packHalf2x16(scales), packHalf2x16(minimums));
    if (SCALING != ODD_NIBBLE) Words(target).at[first_word + scales_index(step, lane)] = HAS_SUPERS ? codes : halves.x;
    if (SCALING == HALF_MINIMUM) Words(target).at[first_word + minimums_index(step, lane)] = halves.y;
    if (HAS_SUPERS && column % 256 == 0) {
        if (HAS_MINIMUM) WordPairs(target).at[tile * (TILE_BYTES / 8) + supers_index(step, lane)] = halves;
        else Words(target).at[first_word + supers_index(step, lane)] = halves.x;
    }
    if (column == 0) {
        const uint tile_row = lane / 4 * 2;
        const uvec2 gains = uvec2(127 - row_exponent(tile_row), 127 - row_exponent(tile_row + 1));
        Words(target).at[first_word + gains_index(lane)] = gains.x << 7 | gains.y << 23;
    }
}

void main() {
    const uint tile = gl_WorkGroupID.x * tile_stride, lane = THREAD % 32;
    if (QUANTISED) find_largest_scales();
    for (uint step = THREAD / 32; step < STEPS; step += WORKGROUP / 32) {
        if (!QUANTISED) write_floats(tile, step, lane);
        if (QUANTISED) write_quants(tile, step, lane);
        if (QUANTISED && lane % 2 == 0) write_scales(tile, step, lane);
        if (HAS_CODEBOOK) write_codebook_fields(tile, step, lane);
    }
}
