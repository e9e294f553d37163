#version 460
// Attention for many rows, as in reading a prompt. Each subgroup has its own rows, and the workgroup shares each
// block of keys and values through shared memory, already as fragments. The next block loads meanwhile.
#include "common.glsl"
#include "fragments.glsl"
#include "attention.glsl"

layout(constant_id = 3) const uint STAGES = 2;  // with one, each block needs a second barrier

const uint SUBGROUPS = WORKGROUP / 32;
const uint ROW_TILES = BLOCK_ROWS / SUBGROUPS / 16;
const uint KEY_TILES = BLOCK_KEYS / 16;
#include "attention_fragments.glsl"

const uint KEY_SLABS = KEY_TILES * SLABS;  // then as many of values
const uint OWN_SLABS = CEIL_DIV(2 * KEY_SLABS, SUBGROUPS);
const uint STAGE_CHUNKS = 2 * KEY_SLABS * 128;

shared uvec4 staged[STAGES * STAGE_CHUNKS];

Slab next_slabs[OWN_SLABS];
uint stage_at = 0, next_page;

uint staged_index(uint slab, uint chunk) { return stage_at + THREAD % 32 + (slab * 4 + chunk) * 32; }
uvec4 key_chunk(uint key_tile, uint slab, uint chunk) { return staged[staged_index(key_tile * SLABS + slab, chunk)]; }
uvec4 value_chunk(uint key_tile, uint slab, uint chunk) { return key_chunk(KEY_TILES + key_tile, slab, chunk); }

uint own_slab(uint i) { return i * SUBGROUPS + THREAD / 32; }

// Known to the compiler wherever the slabs divide evenly.
bool holds_values(uint i) { return (KEY_SLABS % SUBGROUPS == 0 ? i * SUBGROUPS : own_slab(i)) >= KEY_SLABS; }

void load_block(uint page, uint first_key) {
    UNROLL(i, OWN_SLABS) {
        const uint key = first_key + own_slab(i) % KEY_SLABS / SLABS * 16;
        next_slabs[i] = load_slab(holds_values(i), page, key, own_slab(i) % SLABS);
    }
    next_page = listed_page(first_key + BLOCK_KEYS);
}

void attend_block(uint first_key, bool masking) {
    if (STAGES == 1) barrier();
    UNROLL(i, OWN_SLABS) UNROLL(chunk, 4) {
        const uvec4 as_keys = key_fragments(next_slabs[i]).chunks[chunk];
        const uvec4 as_values = value_fragments(next_slabs[i]).chunks[chunk];
        if (2 * KEY_SLABS % SUBGROUPS == 0 || own_slab(i) < 2 * KEY_SLABS) {
            staged[staged_index(own_slab(i), chunk)] = mix(as_keys, as_values, bvec4(holds_values(i)));
        }
    }
    load_block(next_page, first_key + BLOCK_KEYS);
    barrier();
    score_keys(first_key, masking);
    weigh_keys();
    add_values();
    if (STAGES == 2) stage_at = STAGE_CHUNKS - stage_at;
}

vec4 normalised_quad(uint own, uint pair) {
    return vec4(normalised(result(own, pair), row_of(own)), normalised(result(own, pair + 1), row_of(own)));
}

void emit_rows() {
    UNROLL(own, ROW_TILES * 2) if (row_of(own) < item.rows) {
        const uint row = row_of(own);
        if (item.splits > 1) UNROLL(pair, SLABS * 8) store_split(row, result_dim(pair), result(own, pair));
        else UNROLL(octet, SLABS * 2) {
            store_octet(outputs, output_width, row_column(row), row_head(row) * HEAD_SIZE + result_dim(octet * 4),
                        normalised_quad(own, octet * 4), normalised_quad(own, octet * 4 + 2));
        }
    }
}

void main() {
    if (!load_item()) return;
    load_block(item.first_page, item.first_key);
    begin_rows(THREAD / 32 * ROW_TILES * 16);
    uint first_key = item.first_key;
    if (!MASKED && WINDOW == 0) {
        const uint seen_by_all = min(row_position(0), item.end_key - 1);
        [[dont_unroll]] for (; first_key + BLOCK_KEYS <= seen_by_all; first_key += BLOCK_KEYS) attend_block(first_key, false);
    }
    [[dont_unroll]] do {
        attend_block(first_key, true);
        first_key += BLOCK_KEYS;
    } while (first_key < item.end_key);
    end_rows();
    emit_rows();
    merge_splits();
}
