#version 460
// Mat-vec for a few columns on plain arithmetic: fp32 products, or packed byte products with INT_DOT.
#include "common.glsl"
#ifdef INT_DOT
#extension GL_EXT_integer_dot_product : require
#endif
#ifdef SUBGROUP_REDUCTION
#extension GL_KHR_shader_subgroup_clustered : require
const uint PARTS = WORKGROUP / 32;
#else
const uint PARTS = WORKGROUP / 8;
#endif
#include "weights.glsl"
#include "epilogue.glsl"
#include "matvec.glsl"

Cell cells[AHEAD * TILES];
vec2 sums[TILES * TILE_COLUMNS];

void load_step(uint slot, uint turn) {
    UNROLL(tile, TILES) cells[slot * TILES + tile] = load_cell(weights, own_tile(tile), own_step(turn), THREAD % 32);
}

void multiply_step(uint slot, uint turn) {
    const uint lane = THREAD % 32, k = own_step(turn) * 64 + lane % 4 * 16;
    const float counted = float(counts(turn));  // a branch would keep later loads from starting early
    UNROLL(column, TILE_COLUMNS) {
#ifdef INT_DOT
        const ivec4 bytes = ivec4(inputs.at[q8_input_index(own_column(column), k)]);
        const vec2 scale_and_sum = ReadPairs(inputs).at[q8_input_scale_index(own_column(column), k)] * counted;
        UNROLL(tile, TILES) {
            const Cell cell = cells[slot * TILES + tile];
            ivec2 dots = ivec2(0);
            UNROLL(quad, 4) UNROLL(row, 2) dots[row] += dotPacked4x8EXT(signed_quants(cell, row, quad), bytes[quad]);
            sums[tile * TILE_COLUMNS + column] += vec2(dots) * scale_and_sum.x * row_scales(cell, lane);
            if (QUANT_BITS < 8) sums[tile * TILE_COLUMNS + column] -= scale_and_sum.y * signed_offsets(cell, lane);
        }
#else
        UNROLL(quad, 4) {
            const vec4 x = ReadQuads(inputs).at[float_input_index(own_column(column), k) + quad] * counted;
            UNROLL(tile, TILES) UNROLL(row, 2) {
                const vec4 w = float_weights(cells[slot * TILES + tile], lane, row, quad);
                const uint at = tile * TILE_COLUMNS + column;
                sums[at][row] = fma(w.x, x.x, fma(w.y, x.y, fma(w.z, x.z, fma(w.w, x.w, sums[at][row]))));
            }
        }
#endif
    }
}

void main() {
    if (!begin_experts()) return;
    const uint lane = THREAD % 32;
    UNROLL(slot, AHEAD) load_step(slot, slot);
    vec2 gains[TILES];
    UNROLL(tile, TILES) gains[tile] = own_gains(tile);
    const Extras extras = begin_epilogue();
    begin_weights(weights);

    UNROLL(i, TILES * TILE_COLUMNS) sums[i] = vec2(0);
    [[dont_unroll]] for (uint first = 0; first < LAST_BATCH; first += AHEAD) {
        UNROLL(slot, AHEAD) {
            multiply_step(slot, first + slot);
            load_step(slot, first + AHEAD + slot);
        }
    }
    UNROLL(slot, TEAM_STEPS - LAST_BATCH) multiply_step(slot, LAST_BATCH + slot);

    UNROLL(tile, TILES) UNROLL(column, TILE_COLUMNS) {
        const vec2 sum = sums[tile * TILE_COLUMNS + column] * gains[tile];
#ifdef SUBGROUP_REDUCTION
        const vec2 row_sum = subgroupClusteredAdd(sum, 4);
        if (lane % 4 == 0) partial_sums[partial_index(THREAD / 32, column, tile, lane / 4)] = row_sum;
#else
        partial_sums[partial_index(THREAD / 32 * 4 + lane % 4, column, tile, lane / 4)] = sum;
#endif
    }
    end_epilogue(extras);
}
