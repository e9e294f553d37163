#version 460
// Attention for a few rows, as in decoding. Subgroups take turns at the keys and read them straight from memory.
#include "common.glsl"
#include "fragments.glsl"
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

void main() {
    if (!load_item()) return;
    const uint part = THREAD / 32, own_offset = part * KEY_TILES * 16;
    uint page = page_of(item.first_key + own_offset);
    begin_rows(0);
    uint block = item.first_key;
    [[dont_unroll]] do {
        const uint first_key = block + own_offset;
        UNROLL(i, KEY_TILES * SLABS) key_slabs[i] = load_slab(false, page, first_key + i / SLABS * 16, i % SLABS);
        UNROLL(i, KEY_TILES * SLABS) value_slabs[i] = load_slab(true, page, first_key + i / SLABS * 16, i % SLABS);
        page = listed_page(first_key + BLOCK_KEYS);
        score_keys(first_key, true);
        weigh_keys();
        add_values();
        block += BLOCK_KEYS;
    } while (block < item.end_key);
    end_rows();

    UNROLL(own, 2) if (in_use(own) && row_of(own) < item.rows) {
        const uint at = part * BLOCK_ROWS + row_of(own);
        const uint first_pair = at * HEAD_PAIRS + THREAD % 4 * 8;
        UNROLL(pair, SLABS * 8) part_sums[first_pair + pair / 8 * 32 + pair % 8] = result(own, pair).sums;
        if (THREAD % 4 == 0) part_weights[at] = vec2(largest[own], weight[own]);
    }
    finish_parts();
}
