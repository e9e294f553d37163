// Shared by the copy kernels. Elements move as bits, so NaNs and subnormals arrive unchanged.
#include "common.glsl"
#extension GL_EXT_shader_16bit_storage : require

layout(constant_id = 1) const uint ELEMENT_BYTES = 4;
const uint PER_VECTOR = 16 / ELEMENT_BYTES;

layout(buffer_reference, buffer_reference_align = 2) buffer ShortWords { uint16_t at[]; };

uint load_element(Chunks array, uint index) {
    if (ELEMENT_BYTES == 2) return uint(ShortWords(array).at[index]);
    return Words(array).at[index];
}

void store_element(Chunks array, uint index, uint bits) {
    if (ELEMENT_BYTES == 2) ShortWords(array).at[index] = uint16_t(bits);
    else Words(array).at[index] = bits;
}

uint group_index() {
    return gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
}
