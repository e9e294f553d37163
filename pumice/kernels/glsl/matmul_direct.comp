#version 460
// Matmul for Vulkan on a CPU, at any width. There a load that all lanes share is cheap and any other is slow, from
// shared memory too. So a thread takes a pair of rows along all of K, and every lane reads the same input.
#include "common.glsl"
#include "weights.glsl"
#include "epilogue.glsl"
#include "matmul_tile.glsl"

const uint OWN_ROWS = 2 * TILES_PER_OUTPUT;

vec2 sums[TILES_PER_OUTPUT * TILE_COLUMNS];
uint first_tile;

uint own_tile(uint tile) { return first_tile + THREAD / 8 * TILES_PER_OUTPUT + tile; }

void multiply_cells(uint step, uint group) {
    const uint lane = THREAD % 8 * 4 + group;
    vec4 w[OWN_ROWS * 4];
    UNROLL(tile, TILES_PER_OUTPUT) {
        const Cell cell = load_cell(weights, weight_tile(own_tile(tile)), step, lane);
        UNROLL(row, 2) UNROLL(quad, 4) w[(tile * 2 + row) * 4 + quad] = float_weights(cell, lane, row, quad);
    }
    UNROLL(column, TILE_COLUMNS) {
        vec4 products = vec4(0);  // of each row
        UNROLL(quad, 4) {
            const vec4 x = ReadQuads(inputs).at[float_input_index(input_column(column), step * 64) + group * 4 + quad];
            UNROLL(i, 4) UNROLL(row, OWN_ROWS) products[row] = fma(w[row * 4 + quad][i], x[i], products[row]);
        }
        UNROLL(tile, TILES_PER_OUTPUT) sums[tile * TILE_COLUMNS + column] += tile == 0 ? products.xy : products.zw;
    }
}

void multiply_tiles() {
    UNROLL(i, TILES_PER_OUTPUT * TILE_COLUMNS) sums[i] = vec2(0);
    const uvec2 steps = split_steps(STEPS, 1);
    // A CPU runs the body once more with no lane left, and still makes the loads that lanes share.
    [[dont_unroll]] for (uint at = steps.x * 4; at < steps.y * 4; at++) multiply_cells(min(at / 4, STEPS - 1), at % 4);

    const uint row = own_tile(0) * 16 + THREAD % 8 * 2, up_tile = TILES_PER_OUTPUT - 1;
    const vec2 gains = load_gains(weights, weight_tile(own_tile(0)), THREAD % 8 * 4);
    const vec2 up_gains = load_gains(weights, weight_tile(own_tile(up_tile)), THREAD % 8 * 4);
    // One copy of the epilogue compiles much sooner than one for each column.
    [[dont_unroll]] for (uint column = 0; column < TILE_COLUMNS; column++) {
        emit_tile_pair(row, column, sums[column] * gains, sums[up_tile * TILE_COLUMNS + column] * up_gains,
                       tile_extras(row, column));
    }
}

void main() {
    if (!find_expert(gl_WorkGroupID.x * TILE_COLUMNS)) return;
    begin_weights(weights);
    // Twice if the tile was sized for a gated epilogue that is left to another dispatch.
    for (first_tile = 0; first_tile < TILE_ROWS / 16; first_tile += WORKGROUP / 8 * TILES_PER_OUTPUT) multiply_tiles();
}
