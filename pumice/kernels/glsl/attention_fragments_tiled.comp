#version 460
// Attention for many rows, as in reading a prompt. Each subgroup has its own rows, and the workgroup shares each
// block of keys and values through shared memory, already as fragments. Keys and values take turns: while
// one is multiplied, the other is on its way through registers.
#include "common.glsl"
#include "fragments.glsl"
#include "attention.glsl"

const uint SUBGROUPS = WORKGROUP / 32;
const uint ROW_TILES = BLOCK_ROWS / SUBGROUPS / 16;
const uint KEY_TILES = BLOCK_KEYS / 16;
#include "attention_fragments.glsl"

const uint BLOCK_SLABS = KEY_TILES * SLABS;
const uint OWN_SLABS = CEIL_DIV(BLOCK_SLABS, SUBGROUPS);

shared uvec4 staged_keys[BLOCK_SLABS * 128], staged_values[BLOCK_SLABS * 128];

Slab loaded[OWN_SLABS];
uint page;

uint staged_index(uint slab, uint chunk) { return THREAD % 32 + (slab * 4 + chunk) * 32; }
uvec4 key_chunk(uint key_tile, uint slab, uint chunk) {
    return staged_keys[staged_index(key_tile * SLABS + slab, chunk)];
}
uvec4 value_chunk(uint key_tile, uint slab, uint chunk) {
    return staged_values[staged_index(key_tile * SLABS + slab, chunk)];
}

// Where subgroups outnumber slabs, the spare ones repeat a slab and store nothing.
uint own_slab(uint i) { return (i * SUBGROUPS + THREAD / 32) % BLOCK_SLABS; }
bool stores(uint i) { return BLOCK_SLABS % SUBGROUPS == 0 || i * SUBGROUPS + THREAD / 32 < BLOCK_SLABS; }

void load_block(bool of_values, uint first_key) {
    UNROLL(i, OWN_SLABS)
        loaded[i] = load_slab(of_values, page, first_key + own_slab(i) / SLABS * 16, own_slab(i) % SLABS);
}

void attend_block(uint first_key, bool masking) {
    UNROLL(i, OWN_SLABS) UNROLL(chunk, 4) {
        if (stores(i)) staged_keys[staged_index(own_slab(i), chunk)] = key_fragments(loaded[i]).chunks[chunk];
    }
    load_block(true, first_key);
    page = listed_page(first_key + BLOCK_KEYS);
    barrier();
    score_keys(first_key, masking);

    UNROLL(i, OWN_SLABS) UNROLL(chunk, 4) {
        if (stores(i)) staged_values[staged_index(own_slab(i), chunk)] = value_fragments(loaded[i]).chunks[chunk];
    }
    load_block(false, first_key + BLOCK_KEYS);
    barrier();
    weigh_keys();
    add_values();
}

void main() {
    if (!load_item()) return;
    page = item.first_page;
    load_block(false, item.first_key);
    begin_rows(THREAD / 32 * ROW_TILES * 16);
    uint first_key = item.first_key;
    if (!MASKED && WINDOW == 0) {
        const uint seen_by_all = min(row_position(0), item.end_key - 1);
        [[dont_unroll]] for (; first_key + BLOCK_KEYS <= seen_by_all; first_key += BLOCK_KEYS)
            attend_block(first_key, false);
    }
    [[dont_unroll]] do {
        attend_block(first_key, true);
        first_key += BLOCK_KEYS;
    } while (first_key < item.end_key);
    end_rows();
    emit_rows();
    merge_splits();
}
