#version 460
// Attention for heads too wide for one subgroup's registers. Each subgroup takes 64 dimensions: their shares of the
// scores meet in shared memory, and then each adds up its own dimensions of the values.
#include "common.glsl"
#include "fragments.glsl"
#include "attention.glsl"

#define SLAB_PER_SUBGROUP
const uint ROW_TILES = CEIL_DIV(BLOCK_ROWS, 16);
const uint KEY_TILES = BLOCK_KEYS / 16;
#include "attention_fragments.glsl"

const uint PRODUCTS = ROW_TILES * KEY_OCTETS;

shared vec4 shares[PRODUCTS * WORKGROUP], totals[PRODUCTS * 32];

Slab key_slabs[KEY_TILES], value_slabs[KEY_TILES];

uvec4 key_chunk(uint key_tile, uint slab, uint chunk) { return key_fragments(key_slabs[key_tile]).chunks[chunk]; }
uvec4 value_chunk(uint key_tile, uint slab, uint chunk) { return value_fragments(value_slabs[key_tile]).chunks[chunk]; }

void add_up_products() {
    const uint lane = THREAD % 32, own = min(THREAD / 32, PRODUCTS - 1);
    UNROLL(i, PRODUCTS) shares[i * WORKGROUP + THREAD] = products[i];
    barrier();
    if (THREAD < PRODUCTS * 32) {
        vec4 total = vec4(0);
        UNROLL(subgroup, WORKGROUP / 32) total += shares[own * WORKGROUP + subgroup * 32 + lane];
        totals[THREAD] = total;
    }
    barrier();
    UNROLL(i, PRODUCTS) products[i] = totals[i * 32 + lane];
}

void main() {
    if (!load_item()) return;
    uint first_key = item.first_key, page = item.first_page;
    UNROLL(i, KEY_TILES) key_slabs[i] = load_slab(false, page, first_key + i * 16, 0);
    uint next_page = listed_page(first_key + BLOCK_KEYS);
    begin_rows(0);
    [[dont_unroll]] do {
        UNROLL(i, KEY_TILES) value_slabs[i] = load_slab(true, page, first_key + i * 16, 0);
        multiply_keys();
        page = next_page;
        UNROLL(i, KEY_TILES) key_slabs[i] = load_slab(false, page, first_key + BLOCK_KEYS + i * 16, 0);
        next_page = listed_page(first_key + 2 * BLOCK_KEYS);
        add_up_products();
        score_products(first_key, true);
        weigh_keys();
        add_values();
        first_key += BLOCK_KEYS;
    } while (first_key < item.end_key);
    end_rows();
    emit_rows();
    merge_splits();
}
