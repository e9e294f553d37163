// The arithmetic of matmul_tiled.comp in packed byte products: a chunk is a group of 16, and scales apply in fp32.

// The groups that share their scales in both operands, and so can be added as integers.
const uint RUN = (1 << SCALING & (1 << HALF | 1 << HALF_MINIMUM | 1 << BYTE_MINIMUM)) != 0 ? 2 : 1;

shared vec2 weight_factors[4 * GROUP_STRIDE];  // scale, offset
shared vec2 input_factors[4 * TILE_COLUMNS];   // scale, the sum of the run that starts here

vec4 next_factors[LOADED_COLUMNS * 2];

float sum_unit() { return 1; }

void load_column(uint slot, uint column, uint k, uint slice) {
    UNROLL(group, 4) next_inputs[slot * 4 + group] = inputs.at[q8_input_index(column, k) + group];
    UNROLL(i, 2) next_factors[slot * 2 + i] = ReadQuads(inputs).at[q8_input_scale_index(column, k) / 2 + i];
}

void stage_column(uint slot, uint column) {
    UNROLL(group, 4) staged_inputs[group * TILE_COLUMNS + column] = next_inputs[slot * 4 + group];
    UNROLL(i, 2) {
        const vec4 factors = next_factors[slot * 2 + i];
        input_factors[i * 2 * TILE_COLUMNS + column] = vec2(factors.x, RUN == 2 ? factors.y + factors.w : factors.y);
        if (RUN == 1) input_factors[(i * 2 + 1) * TILE_COLUMNS + column] = factors.zw;
    }
}

// Taking the zero point off the bytes here spares every sum a term.
uint centred_quants(Cell cell, uint row, uint quad) {
    if (HAS_MINIMUM || ZERO == 128) return signed_quants(cell, row, quad);
    return quants(cell, row, quad) + (128 - ZERO) * 0x01010101 ^ 0x80808080;
}

void stage_cell(Cell cell, uint tile, uint slice) {
    UNROLL(row, 2) {
        uvec4 bytes;
        UNROLL(quad, 4) bytes[quad] = centred_quants(cell, row, quad);
        staged_weights[cell_row_index(tile, row)] = bytes;
        weight_factors[cell_row_index(tile, row)] =
            vec2(row_scales(cell, cell_lane())[row], signed_offsets(cell, cell_lane())[row]);
    }
}

void multiply_slice(uint slice) {
    EACH_GROUP(group, RUN) {
        ivec4 w[THREAD_ROWS * RUN];
        vec2 row_factors[THREAD_ROWS];
        UNROLL(row, THREAD_ROWS) {
            UNROLL(part, RUN) w[row * RUN + part] = ivec4(staged_weights[own_row_index(group + part, row)]);
            row_factors[row] = weight_factors[own_row_index(group, row)];
        }
        UNROLL(column, THREAD_COLUMNS) {
            ivec4 x[RUN];
            UNROLL(part, RUN) x[part] = ivec4(staged_inputs[own_column_index(group + part, column)]);
            const vec2 column_factors = input_factors[own_column_index(group, column)];
            UNROLL(row, THREAD_ROWS) {
                int total = 0;
                UNROLL(part, RUN) UNROLL(i, 4) total += dotPacked4x8EXT(w[row * RUN + part][i], x[part][i]);
                const uint at = row * THREAD_COLUMNS + column;
                sums[at] = fma(float(total) * column_factors.x, row_factors[row].x, sums[at]);
                if (HAS_MINIMUM) sums[at] = fma(-column_factors.y, row_factors[row].y, sums[at]);
            }
        }
    }
}
