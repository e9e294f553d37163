// A pick is one of a token's chosen experts, numbered token * slots + slot. A work list has a word for each pick.
// It is cut into buckets: runs of one expert's picks, padded to the width of a matmul's tile.

const uint PICK_BITS = 20;
const uint PADDING = ~0u << PICK_BITS;  // names no real expert, and the first pick, whose input always exists

uint work_word(uint expert, uint pick) { return expert << PICK_BITS | pick; }
uint expert_of(uint word) { return word >> PICK_BITS; }
uint pick_of(uint word) { return word & (1 << PICK_BITS) - 1; }
