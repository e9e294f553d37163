#version 460
// Flash attention in fp32, for any device. For each block of keys, threads first take a key and four rows each
// and score them; then they take eight dimensions, four rows and a part of the keys, and add up the values.
#include "common.glsl"
#include "attention.glsl"

const uint CHUNKS = HEAD_SIZE / 8;
const uint ROW_QUADS = BLOCK_ROWS / 4;
const uint PARTS = WORKGROUP / (CHUNKS * ROW_QUADS);
#include "attention_parts.glsl"

shared uvec4 block_queries[BLOCK_ROWS * CHUNKS];
shared vec4 scores[ROW_QUADS * BLOCK_KEYS];
shared uint key_places[BLOCK_KEYS];

void score_block(uint first_key) {
    for (uint task = THREAD; task < ROW_QUADS * BLOCK_KEYS; task += WORKGROUP) {
        const uint key = first_key + task % BLOCK_KEYS, first_row = task / BLOCK_KEYS * 4;
        if (key >= item.end_key || first_row >= item.rows) continue;
        const uint place = place_of(page_of(key), key);
        vec4 products = vec4(0);
        for (uint first_chunk = 0; first_chunk < CHUNKS; first_chunk += 4) UNROLL(i, 4) {
            const uvec4 stored = load_cached(keys, KEY_BITS, place, (first_chunk + i) * 8);
            UNROLL(row, 4) {
                const uvec4 query = block_queries[(first_row + row) * CHUNKS + first_chunk + i];
                UNROLL(pair, 4) products[row] += dot(unpackHalf2x16(query[pair]), cached_floats(stored, KEY_BITS, pair));
            }
        }
        UNROLL(row, 4) products[row] = masked_score(scaled_score(products[row]), first_row + row, key);
        scores[task] = products;
        if (first_row == 0) key_places[task] = place;
    }
}

void main() {
    if (!load_item()) return;
    for (uint i = THREAD; i < BLOCK_ROWS * CHUNKS; i += WORKGROUP) block_queries[i] = load_query(i / CHUNKS, i % CHUNKS * 8);

    const uint chunk = THREAD % CHUNKS, quad = THREAD / CHUNKS % ROW_QUADS, part = THREAD / (CHUNKS * ROW_QUADS);
    const bool adds_values = part < PARTS && quad * 4 < item.rows;
    vec4 largest = vec4(NOTHING.largest), weight = vec4(0), sums[8];
    UNROLL(dim, 8) sums[dim] = vec4(0);
    for (uint first_key = item.first_key; first_key < item.end_key; first_key += BLOCK_KEYS) {
        barrier();
        score_block(first_key);
        barrier();
        const uint count = adds_values ? min(BLOCK_KEYS, item.end_key - first_key) : 0;
        const vec4 before = largest;
        for (uint key = part; key < count; key += PARTS) largest = max(largest, scores[quad * BLOCK_KEYS + key]);
        const vec4 keep = exp2(before - largest);
        weight *= keep;
        UNROLL(dim, 8) sums[dim] *= keep;
        for (uint key = part; key < count; key += PARTS) {
            const uvec4 stored = load_cached(values, VALUE_BITS, key_places[key], chunk * 8);
            const vec4 share = exp2(scores[quad * BLOCK_KEYS + key] - largest);
            weight += share;
            UNROLL(dim, 8) sums[dim] += share * cached_floats(stored, VALUE_BITS, dim / 2)[dim % 2];
        }
    }

    if (adds_values) UNROLL(row, 4) {
        const uint at = part * BLOCK_ROWS + quad * 4 + row;
        UNROLL(pair, 4) part_sums[at * HEAD_PAIRS + chunk * 4 + pair] = vec2(sums[pair * 2][row], sums[pair * 2 + 1][row]);
        if (chunk == 0) part_weights[at] = vec2(largest[row], weight[row]);
    }
    finish_parts();
}
