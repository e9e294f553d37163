// The arithmetic of matmul_tiled.comp in fp32: a chunk is a quad.

float sum_unit() { return 1; }

void load_column(uint slot, uint column, uint k, uint slice) {
    UNROLL(group, 4) next_inputs[slot * 4 + group] = inputs.at[float_input_index(column, k) + group * 4 + slice];
}

void stage_column(uint slot, uint column) {
    UNROLL(group, 4) staged_inputs[group * TILE_COLUMNS + column] = next_inputs[slot * 4 + group];
}

void stage_cell(Cell cell, uint tile, uint slice) {
    UNROLL(row, 2)
        staged_weights[cell_row_index(tile, row)] = floatBitsToUint(float_weights(cell, cell_lane(), row, slice));
}

void multiply_slice(uint slice) {
    EACH_GROUP(group, 1) {
        vec4 w[THREAD_ROWS];
        UNROLL(row, THREAD_ROWS) w[row] = uintBitsToFloat(staged_weights[own_row_index(group, row)]);
        UNROLL(column, THREAD_COLUMNS) {
            const vec4 x = uintBitsToFloat(staged_inputs[own_column_index(group, column)]);
            UNROLL(i, 4) UNROLL(row, THREAD_ROWS) {
                sums[row * THREAD_COLUMNS + column] = fma(w[row][i], x[i], sums[row * THREAD_COLUMNS + column]);
            }
        }
    }
}
