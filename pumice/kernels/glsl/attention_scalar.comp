#version 460
// Flash attention in fp32, for any device. For each block of keys, threads first take a key and four rows each
// and score them; then they take eight dimensions, four rows and a part of the keys, and add up the values.
#include "common.glsl"
#include "attention.glsl"

const uint CHUNKS = HEAD_SIZE / 8;
const uint ROW_QUADS = BLOCK_ROWS / 4;
const uint PARTS = WORKGROUP / (CHUNKS * ROW_QUADS);
#include "attention_parts.glsl"

layout(constant_id = 3) const uint AHEAD = 8;  // loads in flight in each thread

const uint KEY_BATCH = CHUNKS % AHEAD == 0 ? AHEAD : 4;

shared vec4 block_queries[ROW_QUADS * HEAD_SIZE];  // one dimension of four rows
shared vec4 scores[ROW_QUADS * BLOCK_KEYS];

uvec4 loaded_values[AHEAD];

void stage_queries() {
    for (uint task = THREAD; task < ROW_QUADS * CHUNKS; task += WORKGROUP) {
        vec4 dims[8];
        UNROLL(row, 4) {
            const uvec4 query = load_query(task / CHUNKS * 4 + row, task % CHUNKS * 8);
            UNROLL(i, 8) dims[i][row] = unpackHalf2x16(query[i / 2])[i % 2];
        }
        UNROLL(i, 8) block_queries[task * 8 + i] = dims[i];
    }
}

void score_block(uint first_key) {
    for (uint task = THREAD; task < ROW_QUADS * BLOCK_KEYS; task += WORKGROUP) {
        const uint key = first_key + task % BLOCK_KEYS, quad = task / BLOCK_KEYS;
        if (key >= item.end_key || quad * 4 >= item.rows) continue;
        const uint place = place_of(page_of(key), key);
        vec4 products = vec4(0);
        [[dont_unroll]] for (uint dim = 0; dim < HEAD_SIZE; dim += 8 * KEY_BATCH) {
            uvec4 stored[KEY_BATCH];
            UNROLL(i, KEY_BATCH) stored[i] = load_cached(keys, KEY_BITS, place, dim + i * 8);
            UNROLL(i, 8 * KEY_BATCH) {
                products += block_queries[quad * HEAD_SIZE + dim + i] *
                            cached_floats(stored[i / 8], KEY_BITS, i % 8 / 2)[i % 2];
            }
        }
        UNROLL(row, 4) products[row] = masked_score(scaled_score(products[row]), quad * 4 + row, key);
        scores[task] = products;
    }
}

// A batch lies within one page.
void load_values(uint first_key) {
    const uint page = page_of(first_key);
    UNROLL(i, AHEAD)
        loaded_values[i] = load_cached(values, VALUE_BITS, place_of(page, first_key + i), THREAD % CHUNKS * 8);
}

void main() {
    if (!load_item()) return;
    stage_queries();

    const uint chunk = THREAD % CHUNKS, quad = THREAD / CHUNKS % ROW_QUADS, part = THREAD / (CHUNKS * ROW_QUADS);
    const bool adds_values = part < PARTS && quad * 4 < item.rows;
    vec4 largest = vec4(NOTHING.largest), weight = vec4(0), sums[8];
    UNROLL(dim, 8) sums[dim] = vec4(0);
    for (uint first_key = item.first_key; first_key < item.end_key; first_key += BLOCK_KEYS) {
        load_values(first_key + part * AHEAD);
        barrier();
        score_block(first_key);
        barrier();
        const uint count = adds_values ? min(BLOCK_KEYS, item.end_key - first_key) : 0;
        for (uint first = part * AHEAD; first < count; first += PARTS * AHEAD) {
            if (first != part * AHEAD) load_values(first_key + first);
            vec4 batch[AHEAD], top = largest;
            UNROLL(i, AHEAD) batch[i] = first + i < count ? scores[quad * BLOCK_KEYS + first + i] : vec4(UNSEEN);
            UNROLL(i, AHEAD) top = max(top, batch[i]);
            const vec4 keep = exp2(largest - top);
            largest = top;
            weight *= keep;
            UNROLL(dim, 8) sums[dim] *= keep;
            UNROLL(i, AHEAD) {
                const vec4 share = exp2(batch[i] - largest);
                weight += share;
                UNROLL(dim, 8) sums[dim] += share * cached_floats(loaded_values[i], VALUE_BITS, dim / 2)[dim % 2];
            }
        }
    }

    if (adds_values) UNROLL(row, 4) {
        const uint at = part * BLOCK_ROWS + quad * 4 + row;
        UNROLL(pair, 4)
            part_sums[part_index(at, chunk * 4 + pair)] = vec2(sums[pair * 2][row], sums[pair * 2 + 1][row]);
        if (chunk == 0) part_weights[at] = vec2(largest[row], weight[row]);
    }
    finish_parts();
}
