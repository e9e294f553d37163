// The one layout of weights on the device. kernels/formats.py sets these constants for each GGUF type.
//
// A tile is 16 rows, stored together. A step is 64 columns of a tile, shared by 32 lanes. Lane l owns a cell:
// rows 2(l/4) and 2(l/4) + 1, columns 16(l%4) to 16(l%4) + 15. A cell has one scale per row, and is exactly a
// lane's share of four matrix fragments, since a product may visit K in any order.
//
// Within a tile each plane lists its steps, and within a step its lanes. A weight is
// ((quant - ZERO) * scale - minimum) * gain. Gains are powers of two, one per row, which bring the row's
// fp16 scales to the top of their range without rounding them.
//
// The planes of a codebook format hold indices and signs, which codebooks.glsl turns into 8-bit quants.

layout(constant_id = 10) const uint STEPS = 1;       // K / 64
layout(constant_id = 11) const uint QUANT_BITS = 4;  // 1 to 6: a sum of the three planes below. 8. 16, 32: floats
layout(constant_id = 12) const uint SCALING = 0;
layout(constant_id = 13) const uint ZERO = 0;
layout(constant_id = 14) const bool BFLOAT = false;

// Byte offsets in a tile. Nibbles, bytes and floats start at 0.
layout(constant_id = 15) const uint CRUMBS_AT = 0;  // two bits per weight
layout(constant_id = 16) const uint BITS_AT = 0;    // one bit per weight
layout(constant_id = 17) const uint SCALES_AT = 0;  // a word per two lanes
layout(constant_id = 18) const uint SUPERS_AT = 0;
layout(constant_id = 19) const uint GAINS_AT = 0;
layout(constant_id = 20) const uint TILE_BYTES = 0;

// Codebook formats have planes of narrow fields, one field for each row and 32 columns.
layout(constant_id = 21) const uint CODEBOOK_WORDS = 0;
// In a field of the scales plane. With 0, the highs have the scale.
layout(constant_id = 22) const uint SCALE_BITS = 16;
layout(constant_id = 23) const uint HIGH_BITS = 0;    // in a field of the plane with the indices' bits past the eighth
layout(constant_id = 24) const uint HIGHS_AT = 0;
layout(constant_id = 25) const uint ADDRESS_AT = 0;
layout(constant_id = 26) const bool TINY_FLOATS = false;  // MXFP4: each index is also a float of four bits

// What a word of the scales plane holds, for the two rows.
const uint UNSCALED = 0;
const uint HALF = 1;            // fp16 scales
const uint HALF_MINIMUM = 2;    // the same, with fp16 minimums in the supers plane
const uint BYTE_MINIMUM = 3;    // a byte of scale and one of minimum, times the fp16 supers of their 256 columns
const uint SIGNED_BYTE = 4;     // a scale plus 128 for each of the two lanes, times the super
const uint NIBBLE_MINIMUM = 5;  // a nibble of scale and one of minimum for each lane, times the supers
const uint ODD_NIBBLE = 6;      // a narrow field with a nibble n for each lane or for both; 2n + 1 times the super

const bool HAS_CODEBOOK = CODEBOOK_WORDS != 0;
const bool QUANTISED = QUANT_BITS <= 8;
const bool HAS_NIBBLES = QUANT_BITS / 4 == 1;
const bool HAS_CRUMBS = (QUANT_BITS & 2) != 0;
const bool HAS_BITS = (QUANT_BITS & 1) != 0;
const bool HAS_SUPERS = SCALING >= BYTE_MINIMUM;
const bool HAS_MINIMUM = (1 << SCALING & (1 << HALF_MINIMUM | 1 << BYTE_MINIMUM | 1 << NIBBLE_MINIMUM)) != 0;
const uint CELL_CHUNKS = QUANT_BITS / 4;

// A quad is four adjacent columns of one of a cell's rows. These give the place of its bits in each byte of a word.
uint crumb_shift(uint row, uint quad) { return quad % 2 * 4 + row * 2; }
uint bit_shift(uint row, uint quad) { return quad * 2 + row; }

// Tiny floats lie where a shift and a mask make fp16 of them. A word has two quads of a row, a byte of each in either
// half: columns 0 and 2 in the low half, 1 and 3 in the high one. In the byte, the first column has its sign in bit 7
// and its magnitude from bit 1 on; the second has them in bit 0 and from bit 4 on.
uint tiny_sign_shift(uint quad, uint pair) { return quad % 2 * 8 + (pair == 0 ? 7 : 0); }
uint tiny_magnitude_shift(uint quad, uint pair) { return quad % 2 * 8 + (pair == 0 ? 1 : 4); }

// Indices within a tile, each in units of what is loaded from there.
uint chunk_index(uint step, uint chunk, uint lane) { return (step * CELL_CHUNKS + chunk) * 32 + lane; }
uint crumbs_index(uint step, uint lane) { return CRUMBS_AT / 8 + step * 32 + lane; }
uint bits_index(uint step, uint lane) { return BITS_AT / 4 + step * 32 + lane; }
uint scales_index(uint step, uint lane) { return SCALES_AT / 4 + step * SCALE_BITS + lane / 2 * SCALE_BITS / 16; }
uint highs_index(uint step, uint lane) { return HIGHS_AT / 4 + step * HIGH_BITS + lane / 2 * HIGH_BITS / 16; }
uint minimums_index(uint step, uint lane) { return SUPERS_AT / 4 + step * 16 + lane / 2; }
uint supers_index(uint step, uint lane) { return SUPERS_AT / (HAS_MINIMUM ? 8 : 4) + step / 4 * 8 + lane / 4; }
uint gains_index(uint lane) { return GAINS_AT / 4 + lane / 4; }

// Each tile ends with its codebook's address, so that kernels need no argument for it.
const uint CODEBOOK_INDEX = ADDRESS_AT / 8;
layout(buffer_reference, buffer_reference_align = 8) buffer Addresses { ReadChunks at[]; };
