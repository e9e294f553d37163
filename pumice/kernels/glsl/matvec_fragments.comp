#version 460
// Matmul for decode widths on matrix cores. Weights go from memory to fragments without touching shared memory.
#include "common.glsl"
#include "fragments.glsl"
const uint PARTS = WORKGROUP / 32;
#include "weights.glsl"
#include "half_weights.glsl"
#include "epilogue.glsl"
#include "matvec.glsl"

const uint OCTETS = CEIL_DIV(TILE_COLUMNS, 8);  // of columns

Cell cells[AHEAD * TILES];
uvec4 step_inputs[2 * OCTETS];
vec4 sums[TILES * OCTETS];

void load_weights(uint slot, uint turn) {
    UNROLL(tile, TILES) cells[slot * TILES + tile] = load_cell(weights, own_tile(tile), own_step(turn), THREAD % 32);
}

// One step ahead is enough for inputs, which come from the cache.
void load_inputs(uint side, uint turn) {
    const uint lane = THREAD % 32, k = own_step(turn) * 64 + lane % 4 * 16 + side * 8;
    UNROLL(octet, OCTETS) {
        const uint column = own_column(octet * 8 + lane / 4);
        step_inputs[side * OCTETS + octet] = counts(turn) ? inputs.at[half_input_index(column, k)] : uvec4(0);
    }
}

void multiply_step(uint slot, uint turn, bool more) {
    UNROLL(side, 2) {
        UNROLL(tile, TILES) UNROLL(which, 2) {
            const Cell cell = cells[slot * TILES + tile];
            const HalfScaling scaling = half_scaling(cell, THREAD % 32);
            const uvec2 upper = half_weights(cell, scaling, 0, side * 2 + which);
            const uvec2 lower = half_weights(cell, scaling, 1, side * 2 + which);
            UNROLL(octet, OCTETS) {
                const uvec2 column = half_of(step_inputs[side * OCTETS + octet], which);
                sums[tile * OCTETS + octet] = multiply_add(upper, lower, column, sums[tile * OCTETS + octet]);
            }
        }
        if (more) load_inputs(side, turn + 1);
    }
}

void main() {
    if (!begin_experts()) return;
    const uint lane = THREAD % 32;
    UNROLL(slot, AHEAD) load_weights(slot, slot);
    UNROLL(side, 2) load_inputs(side, 0);
    vec2 gains[TILES];
    UNROLL(tile, TILES) gains[tile] = own_gains(tile);
    const Extras extras = begin_epilogue();
    if (!TINY_FLOATS) begin_weights(weights);

    UNROLL(i, TILES * OCTETS) sums[i] = vec4(0);
    [[dont_unroll]] for (uint first = 0; first < LAST_BATCH; first += AHEAD) {
        UNROLL(slot, AHEAD) {
            multiply_step(slot, first + slot, true);
            load_weights(slot, first + AHEAD + slot);
        }
    }
    UNROLL(slot, TEAM_STEPS - LAST_BATCH) multiply_step(slot, LAST_BATCH + slot, LAST_BATCH + slot + 1 < TEAM_STEPS);

    UNROLL(tile, TILES) UNROLL(octet, OCTETS) UNROLL(side, 2) {
        const uint column = octet * 8 + lane % 4 * 2 + side;
        const vec2 pair = vec2(sums[tile * OCTETS + octet][side], sums[tile * OCTETS + octet][side + 2]);
        if (column < TILE_COLUMNS) {
            partial_sums[partial_index(THREAD / 32, column, tile, lane / 4)] =
                pair * gains[tile] * (half_weight_unit() * HALF_HEADROOM);
        }
    }
    end_epilogue(extras);
}
