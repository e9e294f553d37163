// Lets any matmul run over a stack of experts. `places` is then a work list, whose words are the dispatch's columns,
// and `rows` are those of one expert. A workgroup takes one bucket, and writes each result to its pick's column.
#include "picks.glsl"

layout(constant_id = 55) const uint PICKS_PER_INPUT = 0;  // those that read one input column; 0 without experts
const bool BUCKETED = PICKS_PER_INPUT != 0;

uint own_expert;  // among those of these weights

// Whether the workgroup that starts at this column has anything to do.
bool find_expert(uint column) {
    if (!BUCKETED) return true;
    const uint expert = expert_of(places.at[column]) - (expert_range & 0xffff), experts = expert_range >> 16;
    own_expert = min(expert, experts - 1);  // some drivers load even where no thread is left
    return expert < experts;
}

uint expert_tile(uint tile) { return BUCKETED ? own_expert * (rows / 16) + tile : tile; }
uint bias_row(uint row) { return BUCKETED ? own_expert * rows + row - first_row : row; }
uint source_column(uint column) { return BUCKETED ? pick_of(places.at[column]) / max(PICKS_PER_INPUT, 1) : column; }

// These take a column's word.
bool is_padding(uint word) { return BUCKETED && word == PADDING; }
uint target_column(uint column, uint word) { return BUCKETED ? pick_of(word) : column; }
