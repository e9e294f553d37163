// A pick is one of a token's chosen experts, numbered token * slots + slot. A work list has a word for each pick.
// It is cut into buckets: runs of one expert's picks, padded to the width of a matmul's tile.

const uint PICK_BITS = 20;
const uint PADDING = ~0u << PICK_BITS;  // names no real expert, and the first pick, whose input always exists

uint work_word(uint expert, uint pick) { return expert << PICK_BITS | pick; }
uint expert_of(uint word) { return word >> PICK_BITS; }
uint pick_of(uint word) { return word & (1 << PICK_BITS) - 1; }

// A token takes the experts with the largest keys. They are ordered as the scores are, with a place for NaN too, and
// end in the expert's number: whatever the scores, no two are equal, and none is ~0.
uint number_mask(uint experts) { return (2u << findMSB(experts)) - 1; }
uint expert_of_key(uint key, uint experts) { return experts - 1 - (key & number_mask(experts)); }

uint choice_key(float score, uint expert, uint experts) {
    const uint bits = floatBitsToUint(score), ordered = bits >= 1u << 31 ? ~bits : bits | 1u << 31;
    return ordered & ~number_mask(experts) | experts - 1 - expert;
}
