// Lets any matmul run over a stack of experts. `places` is then a work list, whose words are the dispatch's columns,
// and `rows` are those of one expert. A workgroup takes one bucket, and writes each result to its pick's column.
#include "picks.glsl"

layout(constant_id = 55) const uint PICKS_PER_INPUT = 0;  // those that read one input column; 0 without experts
// Only for matvec_experts.glsl.
layout(constant_id = 56) const uint USED = 1;            // experts for each token
layout(constant_id = 57) const uint RANKED_EXPERTS = 0;  // if set, a workgroup chooses among so many by itself
layout(constant_id = 58) const bool MERGED = false;      // a workgroup weighs and adds all of a token's picks
layout(constant_id = 59) const bool SHARED = false;      // and the shared expert's result, which `values` has
// Or the stack has a matrix for each head, and no list. The third axis of the dispatch is then the head, which has its
// own part of each input column, and its own rows of the output, `split_stride` apart.
layout(constant_id = 70) const uint HEADS = 0;
layout(constant_id = 71) const uint HEAD_STEPS = 0;  // from one head's inputs to the next's

const bool BY_HEAD = HEADS != 0;
const bool BUCKETED = PICKS_PER_INPUT != 0;
const bool RANKED = RANKED_EXPERTS != 0;

uint own_word, own_expert;  // the expert counts among those of these weights

// Both say whether the bucket is for these weights.
bool take_word(uint word) {
    const uint expert = expert_of(word) - (expert_range & 0xffff), experts = expert_range >> 16;
    own_word = word;
    own_expert = min(expert, experts - 1);  // some drivers load even where no thread is left
    return expert < experts;
}

bool find_expert(uint column) { return !BUCKETED || take_word(places.at[column]); }

uint word_at(uint column) { return RANKED || MERGED ? own_word : places.at[column]; }
uint own_head() { return (expert_range & 0xffff) + gl_WorkGroupID.z; }
uint start_row() { return BY_HEAD ? own_head() * split_stride : first_row; }
uint expert_tile(uint tile) { return (BUCKETED ? own_expert : BY_HEAD ? gl_WorkGroupID.z : 0) * (rows / 16) + tile; }
uint bias_row(uint row) { return BUCKETED ? own_expert * rows + row - first_row : row; }
uint source_column(uint column) { return BUCKETED ? pick_of(word_at(column)) / max(PICKS_PER_INPUT, 1) : column; }

bool is_padding(uint word) { return BUCKETED && word == PADDING; }
uint target_column(uint column, uint word) { return BUCKETED && !MERGED ? pick_of(word) : column; }
