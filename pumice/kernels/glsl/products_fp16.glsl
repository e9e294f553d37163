// The arithmetic of matmul_tiled.comp in packed fp16: a chunk is eight halves.
//
// Only runs of 16 products are added in fp16. Decoded quants are at most about 1, and each slice of a column is
// scaled to just under 512 by a power of two, so a run neither overflows nor sinks into the subnormals.
// Nothing bounds float weights, so their products are taken in fp32.
#include "half_weights.glsl"

shared float input_scales[TILE_COLUMNS];

float sum_unit() { return half_weight_unit() * HALF_HEADROOM; }

void load_column(uint slot, uint column, uint k, uint slice) {
    UNROLL(group, 4) next_inputs[slot * 4 + group] = inputs.at[half_input_index(column, k + slice * 8) + group];
}

void stage_column(uint slot, uint column) {
    f16vec2 largest = f16vec2(0);
    UNROLL(i, 16) largest = max(largest, abs(unpackFloat2x16(next_inputs[slot * 4 + i / 4][i % 4])));
    const uint exponent = packFloat2x16(max(largest, largest.yx)) >> 10 & 31;
    const uint factor_exponent = QUANTISED ? min(38 - exponent, 30) : 15;  // both are biased by 15
    const f16vec2 factor = unpackFloat2x16(factor_exponent * 0x04000400);
    input_scales[column] = uintBitsToFloat(127 + 15 - factor_exponent << 23);
    UNROLL(group, 4) {
        uvec4 scaled;
        UNROLL(i, 4) scaled[i] = packFloat2x16(unpackFloat2x16(next_inputs[slot * 4 + group][i]) * factor);
        staged_inputs[group * TILE_COLUMNS + column] = scaled;
    }
}

void stage_cell(Cell cell, uint tile, uint slice) {
    UNROLL(row, 2) staged_weights[cell_row_index(tile, row)] = half_chunk(cell, cell_lane(), row, slice);
}

void multiply_slice(uint slice) {
    f16vec2 runs[THREAD_ROWS * THREAD_COLUMNS];
    UNROLL(i, THREAD_ROWS * THREAD_COLUMNS) runs[i] = f16vec2(0);
    EACH_GROUP(group, 1) {
        uvec4 w[THREAD_ROWS];
        UNROLL(row, THREAD_ROWS) w[row] = staged_weights[own_row_index(group, row)];
        UNROLL(column, THREAD_COLUMNS) {
            const uvec4 x = staged_inputs[own_column_index(group, column)];
            UNROLL(i, 4) UNROLL(row, THREAD_ROWS) {
                const f16vec2 left = unpackFloat2x16(w[row][i]), right = unpackFloat2x16(x[i]);
                const uint at = row * THREAD_COLUMNS + column;
                if (QUANTISED) runs[at] = fma(left, right, runs[at]);
                else sums[at] = fma(float(left.x), float(right.x), fma(float(left.y), float(right.y), sums[at]));
            }
        }
    }
    if (QUANTISED) UNROLL(column, THREAD_COLUMNS) {
        const float scale = input_scales[own_column(column)];
        UNROLL(row, THREAD_ROWS) {
            const uint at = row * THREAD_COLUMNS + column;
            sums[at] = fma(float(runs[at].x + runs[at].y), scale, sums[at]);
        }
    }
}
