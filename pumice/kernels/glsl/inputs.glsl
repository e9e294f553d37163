// Where a matmul finds its inputs, in each form of activations.glsl. `k` counts along a row of the weights.

const uint INPUT_STEPS = BY_HEAD ? HEADS * HEAD_STEPS : STEPS;

uint input_k(uint k) { return BY_HEAD ? own_head() * HEAD_STEPS * 64 + k : k; }

uint float_input_index(uint column, uint k) { return column * INPUT_STEPS * 16 + input_k(k) / 4; }
uint half_input_index(uint column, uint k) { return half_chunk_index(INPUT_STEPS, column, input_k(k)); }
uint q8_input_index(uint column, uint k) { return q8_chunk_index(INPUT_STEPS, column, input_k(k)); }
uint q8_input_scale_index(uint column, uint k) { return q8_scale_index(INPUT_STEPS, column, input_k(k)); }
