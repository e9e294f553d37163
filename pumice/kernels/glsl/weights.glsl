// Loads and decodes weights. Every kernel reads every format through these functions.
#include "tile_layout.glsl"

// A cell as loaded. The compiler drops the members that a format does not use.
struct Cell {
    uvec4 chunks[8];
    uvec2 crumbs;
    uint bits;
    uint scales;
    uvec2 supers;  // of the scales, of the minimums
    uint highs, lane;
};

Cell load_cell(ReadChunks weights, uint tile, uint step, uint lane) {
    ReadWordPairs pairs = ReadWordPairs(weights);
    ReadWords words = ReadWords(weights);
    const uint first_pair = tile * (TILE_BYTES / 8), first_word = tile * (TILE_BYTES / 4);
    Cell cell;
    UNROLL(chunk, CELL_CHUNKS)
        cell.chunks[chunk] = weights.at[tile * (TILE_BYTES / 16) + chunk_index(step, chunk, lane)];
    if (HAS_CRUMBS) cell.crumbs = pairs.at[first_pair + crumbs_index(step, lane)];
    if (HAS_BITS) cell.bits = words.at[first_word + bits_index(step, lane)];
    if (QUANTISED && SCALE_BITS != 0) cell.scales = words.at[first_word + scales_index(step, lane)];
    if (HIGH_BITS != 0) cell.highs = words.at[first_word + highs_index(step, lane)];
    if (HAS_CODEBOOK) cell.lane = lane;
    if (SCALING == HALF_MINIMUM) cell.supers.y = words.at[first_word + minimums_index(step, lane)];
    else if (HAS_SUPERS && HAS_MINIMUM) cell.supers = pairs.at[first_pair + supers_index(step, lane)];
    else if (HAS_SUPERS) cell.supers.x = words.at[first_word + supers_index(step, lane)];
    return cell;
}

// What the sums of a lane's two rows must be multiplied by.
vec2 load_gains(ReadChunks weights, uint tile, uint lane) {
    if (!QUANTISED) return vec2(1);
    const uint tops = ReadWords(weights).at[tile * (TILE_BYTES / 4) + gains_index(lane)];
    return uintBitsToFloat(uvec2(tops << 16, tops & 0xffff0000));
}

uint moved(uint word, uint from, uint to) { return to > from ? word << (to - from) : word >> (from - to); }

#include "codebooks.glsl"

// A quad's unsigned quants, a byte each, in column order 0, 2, 1, 3: masking then leaves adjacent columns paired.
uint quants(Cell cell, uint row, uint quad) {
    if (HAS_CODEBOOK) return codebook_quants(cell, row, quad);
    if (QUANT_BITS == 8) return cell.chunks[row][quad] ^ 0x80808080;
    const uint crumbs_to = HAS_NIBBLES ? 4 : 0, bits_to = QUANT_BITS - 1;
    uint bytes = 0;
    if (HAS_NIBBLES) bytes = cell.chunks[0][quad] >> 4 * row & 0x0f0f0f0f;
    if (HAS_CRUMBS) bytes |= moved(cell.crumbs[quad / 2], crumb_shift(row, quad), crumbs_to) & 0x03030303u << crumbs_to;
    if (HAS_BITS) bytes |= moved(cell.bits, bit_shift(row, quad), bits_to) & 0x01010101u << bits_to;
    return bytes;
}

// The two rows' small integer scales and minimums, in the low bits of each half of a word.
uint scale_codes(Cell cell, uint lane) {
    if (SCALING == ODD_NIBBLE) return odd_scale_codes(cell);
    if (SCALING == BYTE_MINIMUM) return cell.scales & 0x00ff00ff;
    return cell.scales >> lane % 2 * 8 & (SCALING == SIGNED_BYTE ? 0x00ff00ff : 0x000f000f);
}

uint minimum_codes(Cell cell, uint lane) {
    return SCALING == BYTE_MINIMUM ? cell.scales >> 8 & 0x00ff00ff : cell.scales >> lane % 2 * 8 + 4 & 0x000f000f;
}

const uint SCALE_ZERO = SCALING == SIGNED_BYTE ? 128 : 0;

vec2 code_values(uint codes) { return vec2(codes & 0xffff, codes >> 16); }

vec2 row_scales(Cell cell, uint lane) {
    if (!HAS_SUPERS) return unpackHalf2x16(cell.scales);
    return (code_values(scale_codes(cell, lane)) - float(SCALE_ZERO)) * unpackHalf2x16(cell.supers.x);
}

vec2 row_minimums(Cell cell, uint lane) {
    if (!HAS_MINIMUM) return vec2(0);
    return unpackHalf2x16(cell.supers.y) * (HAS_SUPERS ? code_values(minimum_codes(cell, lane)) : vec2(1));
}

// A quad's weights in column order, before the gain.
vec4 float_weights(Cell cell, uint lane, uint row, uint quad) {
    if (QUANTISED) {
        const float scale = row_scales(cell, lane)[row];
        return bytes_of(quants(cell, row, quad)).xzyw * scale - (float(ZERO) * scale + row_minimums(cell, lane)[row]);
    }
    if (QUANT_BITS == 32) return uintBitsToFloat(cell.chunks[row * 4 + quad]);
    const uvec4 chunk = cell.chunks[row * 2 + quad / 2];
    const uint low = chunk[quad % 2 * 2], high = chunk[quad % 2 * 2 + 1];
    if (BFLOAT) return uintBitsToFloat(uvec4(low << 16, low & 0xffff0000, high << 16, high & 0xffff0000));
    return vec4(unpackHalf2x16(low), unpackHalf2x16(high));
}

// For integer dot products: a weight is signed_quants * row_scales - signed_offsets.
int signed_quants(Cell cell, uint row, uint quad) {
    return int(quants(cell, row, quad) ^ (ZERO == 128 ? 0x80808080 : 0));
}

vec2 signed_offsets(Cell cell, uint lane) {
    return float(ZERO == 128 ? 0 : ZERO) * row_scales(cell, lane) + row_minimums(cell, lane);
}
