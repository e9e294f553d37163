// What the matmuls that stage both operands in shared memory have in common: the walk along K.
//
// A step of K is staged in SLICES, which the including kernel sets. A slice holds four chunks of each row and of each
// column: one from each group of 16 along K. While a slice is multiplied, the next one is on its way to registers.
#include "matmul_tile.glsl"

const uint TILE_CELLS = TILE_ROWS * 2;
const uint THREAD_CELLS = CEIL_DIV(TILE_CELLS, WORKGROUP);

// Whether this thread has a task in the given round, when the workgroup shares `count` of them.
bool has_task(uint round, uint count) { return count % WORKGROUP == 0 || round * WORKGROUP + THREAD < count; }

// The including kernel defines these. Inputs go from load_inputs to stage_inputs in registers.
uint cell_lane();
void load_inputs(uint step, uint slice);
void stage_inputs(uint slice);
void stage_cell(Cell cell, uint tile, uint slice);
void multiply_slice(uint slice);

Cell cells[THREAD_CELLS], next_cells[THREAD_CELLS];

void load_cells(uint step) {
    UNROLL(i, THREAD_CELLS)
        next_cells[i] =
            load_cell(weights, weight_tile(min(i * WORKGROUP + THREAD, TILE_CELLS - 1) / 32), step, cell_lane());
}

// With two buffers, slices alternate between them and need only one barrier each.
void multiply_split(uint buffers) {
    const uvec2 steps = split_steps(STEPS, 1);
    load_cells(min(steps.x, STEPS - 1));
    load_inputs(min(steps.x, STEPS - 1), 0);
    begin_weights(weights);
    [[dont_unroll]] for (uint step = steps.x; step < steps.y; step++) {
        const uint next_step = min(step + 1, steps.y - 1);
        UNROLL(i, THREAD_CELLS) cells[i] = next_cells[i];
        UNROLL(slice, SLICES) {
            if (buffers == 1) barrier();
            UNROLL(i, THREAD_CELLS)
                if (has_task(i, TILE_CELLS)) stage_cell(cells[i], (i * WORKGROUP + THREAD) / 32, slice);
            stage_inputs(slice);
            // Cells of floats take too many registers to hold two steps of them.
            if (slice == (QUANTISED ? 0 : SLICES - 1)) load_cells(next_step);
            load_inputs(slice + 1 < SLICES ? step : next_step, (slice + 1) % SLICES);
            barrier();  // after the loads, so that the compiler cannot put them off
            multiply_slice(slice);
        }
    }
}
