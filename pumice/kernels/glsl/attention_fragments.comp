#version 460
// Attention for a few rows, as in decoding. Subgroups take turns at the keys and read them straight from memory.
#include "common.glsl"
#include "fragments.glsl"
#define LOADS_STAY_PUT
#include "attention.glsl"

const uint ROW_TILES = 1;
const uint PARTS = WORKGROUP / 32;
const uint KEY_TILES = BLOCK_KEYS / PARTS / 16;
#include "attention_fragments.glsl"
#include "attention_parts.glsl"

Slab key_slabs[KEY_TILES * SLABS], value_slabs[KEY_TILES * SLABS];

uvec4 key_chunk(uint key_tile, uint slab, uint chunk) {
    return key_fragments(key_slabs[key_tile * SLABS + slab]).chunks[chunk];
}

uvec4 value_chunk(uint key_tile, uint slab, uint chunk) {
    return value_fragments(value_slabs[key_tile * SLABS + slab]).chunks[chunk];
}

// The barriers only keep the compiler from putting these loads off until they are due.
void load_keys(uint page, uint first_key) {
    UNROLL(i, KEY_TILES * SLABS) key_slabs[i] = load_slab(false, page, first_key + i / SLABS * 16, i % SLABS);
    subgroupBarrier();
}

// Returns the page of the keys after these.
uint load_values(uint page, uint first_key) {
    UNROLL(i, KEY_TILES * SLABS) value_slabs[i] = load_slab(true, page, first_key + i / SLABS * 16, i % SLABS);
    page = listed_page(first_key + BLOCK_KEYS);
    subgroupBarrier();
    return page;
}

void main() {
    if (!load_item()) return;
    const uint part = THREAD / 32;
    uint first_key = item.first_key + part * KEY_TILES * 16, page = page_of(first_key);
    begin_rows(0);
    load_keys(page, first_key);
    page = load_values(page, first_key);
    [[dont_unroll]] for (uint next = item.first_key + BLOCK_KEYS; next < item.end_key; next += BLOCK_KEYS) {
        score_keys(first_key, true);
        first_key += BLOCK_KEYS;
        load_keys(page, first_key);
        weigh_keys();
        add_values();
        page = load_values(page, first_key);
    }
    score_keys(first_key, true);
    weigh_keys();
    add_values();
    end_rows();

    UNROLL(own, 2) if (in_use(own) && row_of(own) < item.rows) {
        const uint at = part * BLOCK_ROWS + row_of(own);
        UNROLL(pair, SLABS * 8)
            if (in_head(result_dim(pair))) part_sums[part_index(at, result_dim(pair) / 2)] = result(own, pair).sums;
        if (THREAD % 4 == 0) part_weights[at] = vec2(largest[own], weight[own]);
    }
    finish_parts();
}
