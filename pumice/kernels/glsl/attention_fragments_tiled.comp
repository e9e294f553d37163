#version 460
// Attention for many rows, as in reading a prompt. Each subgroup has its own rows, and the workgroup shares each
// block of keys and values through shared memory, already as fragments. The next block loads meanwhile.
#include "common.glsl"
#include "fragments.glsl"
#include "attention.glsl"

layout(constant_id = 3) const uint STAGES = 2;      // with one, each block needs a second barrier
layout(constant_id = 4) const uint PASS_KEYS = 16;  // of a block, scored at once

const uint SUBGROUPS = WORKGROUP / 32;
const uint ROW_TILES = BLOCK_ROWS / SUBGROUPS / 16;
const uint KEY_TILES = PASS_KEYS / 16;
#include "attention_fragments.glsl"

const uint BLOCK_SLABS = BLOCK_KEYS / 16 * SLABS * 2;  // [key tile][keys, values][slab]
const uint OWN_SLABS = CEIL_DIV(BLOCK_SLABS, SUBGROUPS);
const uint STAGE_CHUNKS = BLOCK_SLABS * 128;

shared uvec4 staged[STAGES * STAGE_CHUNKS];

Slab next_slabs[OWN_SLABS];
uint pass_at;

uvec4 key_chunk(uint key_tile, uint slab, uint chunk) { return staged[pass_at + ((key_tile * 2 * SLABS + slab) * 4 + chunk) * 32]; }
uvec4 value_chunk(uint key_tile, uint slab, uint chunk) { return key_chunk(key_tile, SLABS + slab, chunk); }

uint own_slab(uint i) { return i * SUBGROUPS + THREAD / 32; }
bool holds_values(uint slab) { return slab / SLABS % 2 == 1; }

void load_block(uint page, uint first_key) {
    UNROLL(i, OWN_SLABS) {
        const uint slab = own_slab(i);
        next_slabs[i] = load_slab(holds_values(slab), page, first_key + slab / (2 * SLABS) * 16, slab % SLABS);
    }
}

void stage_block(uint stage_at) {
    UNROLL(i, OWN_SLABS) if (BLOCK_SLABS % SUBGROUPS == 0 || own_slab(i) < BLOCK_SLABS) {
        const uint at = stage_at + own_slab(i) * 128 + THREAD % 32;
        if (holds_values(own_slab(i))) UNROLL(chunk, 4) staged[at + chunk * 32] = value_fragments(next_slabs[i]).chunks[chunk];
        else UNROLL(chunk, 4) staged[at + chunk * 32] = key_fragments(next_slabs[i]).chunks[chunk];
    }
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
    uint next_page = page_of(item.first_key + BLOCK_KEYS), stage_at = 0;
    begin_rows(THREAD / 32 * ROW_TILES * 16);
    const uint last_row = subgroup_first_row + ROW_TILES * 16 - 1;
    const uint own_end = subgroup_first_row >= item.rows ? 0 : MASKED ? item.end_key : min(item.end_key, row_position(last_row) + 1);
    [[dont_unroll]] for (uint first_key = item.first_key; first_key < item.end_key; first_key += BLOCK_KEYS) {
        if (STAGES == 1) barrier();
        stage_block(stage_at);
        load_block(next_page, first_key + BLOCK_KEYS);
        next_page = page_of(first_key + 2 * BLOCK_KEYS);
        barrier();
        pass_at = stage_at + THREAD % 32;
        [[dont_unroll]] for (uint key = first_key; key < first_key + BLOCK_KEYS && WORTH_DOING(key < own_end); key += PASS_KEYS) {
            attend(key);
            pass_at += KEY_TILES * 2 * SLABS * 128;
        }
        if (STAGES == 2) stage_at = STAGE_CHUNKS - stage_at;
    }
    end_rows();
    emit_rows();
    merge_splits();
}
