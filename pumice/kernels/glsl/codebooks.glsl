// Decodes the formats whose weights are looked up. kernels/codebooks.py makes the tables.
//
// QUANT_BITS  an index stands for  a cell holds
// 4           2 weights            a byte for each pair of columns
// 3           4 magnitudes         a word of indices for each row in the crumbs, and the signs in the bits
// 2           8 magnitudes         a word of indices and one of signs in the crumbs
// 1           8 of -1, 0, 1        a word of indices in the bits; the highs say whether 1/8 is added or taken away

shared uint codebook[HAS_CODEBOOK ? CODEBOOK_WORDS : 4];

// The whole workgroup calls this before it decodes. Loads of cells that were issued earlier hide its latency.
void begin_weights(ReadChunks weights) {
    if (!HAS_CODEBOOK) return;
    ReadChunks table = Addresses(weights).at[CODEBOOK_INDEX];
    UNROLL(round, CEIL_DIV(CODEBOOK_WORDS / 4, WORKGROUP)) {
        const uint at = round * WORKGROUP + THREAD;
        const uvec4 words = table.at[min(at, CODEBOOK_WORDS / 4 - 1)];
        if (at < CODEBOOK_WORDS / 4) UNROLL(i, 4) codebook[at * 4 + i] = words[i];
    }
    barrier();
}

// A row's narrow field, in the low bits of the result.
uint field_of(uint word, uint width, uint lane, uint row) { return word >> lane / 2 * 2 * width % 32 >> row * width; }

// The two rows' scales, in the halves of a word.
uint odd_scale_codes(Cell cell) {
    uint codes = 0x00010001;
    UNROLL(row, 2) {
        const uint nibbles =
            field_of(cell.scales, SCALE_BITS, cell.lane, row) >> (SCALE_BITS == 8 ? cell.lane % 2 * 4 : 0);
        codes |= (SCALE_BITS == 0 ? field_of(cell.highs, HIGH_BITS, cell.lane, row) >> 12 & 7 : nibbles & 15)
                 << 16 * row + 1;
    }
    return codes;
}

// A quad's 8-bit quants, as two words with a column in each half.
uvec2 paired_entries(Cell cell, uint row, uint quad) {
    const uint indices = cell.chunks[0][row * 2 + quad / 2] >> quad % 2 * 16;
    return uvec2(codebook[indices & 255], codebook[indices >> 8 & 255]);
}

uint codebook_quants(Cell cell, uint row, uint quad) {
    if (TINY_FLOATS) {
        const uint indices = cell.chunks[0][row * 2 + quad / 2] >> quad % 2 * 8;
        return codebook[indices & 255] | codebook[indices >> 16 & 255] << 16;
    }
    if (QUANT_BITS == 4) {
        const uvec2 pairs = paired_entries(cell, row, quad);
        return pairs.x | pairs.y << 8;
    }
    const uint lookups = QUANT_BITS == 3 ? 4 : 2, lookup = quad * lookups / 4;  // of a row of the cell
    const uint lows = QUANT_BITS == 3 ? cell.crumbs[row] : (QUANT_BITS == 2 ? cell.crumbs.x : cell.bits) >> 16 * row;
    uint index = lows >> 8 * lookup & 255, field = 0, highs = 0;
    if (HIGH_BITS != 0) {
        const uint stride = SCALE_BITS == 0 ? 3 : HIGH_BITS / lookups / 2;
        field = field_of(cell.highs, HIGH_BITS, cell.lane, row);
        highs = field >> cell.lane % 2 * lookups * stride >> lookup * stride;
        index |= (highs & (1 << min(stride, 3)) - 1) << 8;
    }
    if (QUANT_BITS == 1) {
        const bool lowered = (SCALE_BITS == 0 ? field & 0x8000 : highs & 8) != 0;
        return (moved(codebook[index], quad % 2 * 4, 3) & 0x18181818) + (lowered ? 0x77777777 : 0x79797979);
    }
    const uint entry = codebook[QUANT_BITS == 3 ? index : index * 2 + quad % 2];
    const uint negative = (QUANT_BITS == 3 ? cell.bits : cell.crumbs.y) >> bit_shift(row, quad) & 0x01010101;
    return (entry ^ negative * 255) + negative;
}
