// For attention kernels whose threads divide the keys into PARTS: the parts' results meet in shared memory.

shared vec2 part_sums[PARTS * BLOCK_ROWS * (RESULT_PAIRS + 4)];
shared vec2 part_weights[PARTS * BLOCK_ROWS];  // largest score, total weight

// Laid out like the splits' results, so that the lanes of a fragment write to different banks.
uint part_index(uint part_row, uint pair) { return part_row * (RESULT_PAIRS + 4) + shuffled(pair); }

void finish_parts() {
    // The first split takes in a shared prefix's results here, so that a lone one needs no merge.
    const uint prefix_splits = item.split == 0 ? item.prefix_splits : 0;
    item.prefix_splits = 0;
    barrier();
    for (uint first = 0; first < item.rows * HEAD_PAIRS; first += WORKGROUP) {
        const uint row = (first + THREAD) / HEAD_PAIRS, pair = (first + THREAD) % HEAD_PAIRS,
                   stored_row = min(row, item.rows - 1);
        Partial all = NOTHING;
        UNROLL(part, PARTS) all.largest = max(all.largest, part_weights[part * BLOCK_ROWS + stored_row].x);
        UNROLL(part, PARTS) {
            const uint at = part * BLOCK_ROWS + stored_row;
            const float keep = exp2(part_weights[at].x - all.largest);
            all.sums += part_sums[part_index(at, pair)] * keep;
            all.weight += part_weights[at].y * keep;
        }
        emit_partial(row, pair * 2, with_prefix(all, prefix_splits, stored_row, pair));
    }
    merge_splits();
}
