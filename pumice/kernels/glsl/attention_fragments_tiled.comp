#version 460
// Attention for many rows, as in reading a prompt. Each subgroup has its own rows, and the workgroup shares each
// block of keys and values through shared memory, already as fragments. The next block loads meanwhile.
#include "common.glsl"
#include "fragments.glsl"
#include "attention.glsl"

const uint SUBGROUPS = WORKGROUP / 32;
const uint ROW_TILES = BLOCK_ROWS / SUBGROUPS / 16;
const uint KEY_TILES = BLOCK_KEYS / 16;
#include "attention_fragments.glsl"

layout(constant_id = 3) const uint STAGES = 2;  // with one, each block needs a second barrier

const uint KEY_SLABS = KEY_TILES * SLABS;  // then as many of values
const uint OWN_SLABS = CEIL_DIV(2 * KEY_SLABS, SUBGROUPS);
const uint STAGE_CHUNKS = 2 * KEY_SLABS * 128;

shared uvec4 staged[STAGES * STAGE_CHUNKS];

Slab next_slabs[OWN_SLABS];
uint stage_at = 0;

uint staged_index(uint slab, uint chunk) { return stage_at + (slab * 4 + chunk) * 32 + THREAD % 32; }
uvec4 key_chunk(uint key_tile, uint slab, uint chunk) { return staged[staged_index(key_tile * SLABS + slab, chunk)]; }
uvec4 value_chunk(uint key_tile, uint slab, uint chunk) { return key_chunk(KEY_TILES + key_tile, slab, chunk); }

void load_block(uint page, uint first_key) {
    UNROLL(i, OWN_SLABS) {
        const uint slab = i * SUBGROUPS + THREAD / 32, key = first_key + slab % KEY_SLABS / SLABS * 16;
        if (slab < KEY_SLABS) next_slabs[i] = load_keys(page, key, slab % SLABS);
        else next_slabs[i] = load_values(page, key, slab % SLABS);
    }
}

void stage_block() {
    UNROLL(i, OWN_SLABS) {
        const uint slab = i * SUBGROUPS + THREAD / 32;
        if (slab < KEY_SLABS) UNROLL(chunk, 4) staged[staged_index(slab, chunk)] = key_fragments(next_slabs[i]).chunks[chunk];
        else if (slab < 2 * KEY_SLABS) UNROLL(chunk, 4) staged[staged_index(slab, chunk)] = value_fragments(next_slabs[i]).chunks[chunk];
    }
}

void main() {
    if (!load_item()) return;
    load_block(item.first_page, item.first_key);
    uint next_page = page_of(item.first_key + BLOCK_KEYS);
    begin_rows(THREAD / 32 * ROW_TILES * 16);
    const uint last_seen = MASKED ? item.end_key : row_position(subgroup_first_row + ROW_TILES * 16 - 1);
    [[dont_unroll]] for (uint first_key = item.first_key; first_key < item.end_key; first_key += BLOCK_KEYS) {
        if (STAGES == 1) barrier();
        stage_block();
        barrier();
        load_block(next_page, first_key + BLOCK_KEYS);
        next_page = page_of(first_key + 2 * BLOCK_KEYS);
        if (WORTH_DOING(first_key <= last_seen && subgroup_first_row < item.rows)) attend(first_key);
        if (STAGES == 2) stage_at = STAGE_CHUNKS - stage_at;
    }
    end_rows();
    UNROLL(own, ROW_TILES * 2) UNROLL(pair, SLABS * 8) emit_partial(row_of(own), result_dim(pair), result(own, pair));
    merge_splits();
}
