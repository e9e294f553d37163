// 16x8x16 matrix products whose operands are filled straight from registers.
//
// Vulkan promises no element order, so these kernels run only where probe_fragments.comp finds this one.
// With g = lane / 4 and t = lane % 4, a lane holds:
//   left   rows g and g + 8, each at k = 2t, 2t + 1, 2t + 8, 2t + 9
//   right  column g, at the same k
//   sums   rows g and g + 8, each at columns 2t, 2t + 1
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_shuffle : require

#ifndef EMULATED
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

vec4 multiply_add(uvec2 upper_row, uvec2 lower_row, uvec2 column, vec4 sums) {
    coopmat<float16_t, gl_ScopeSubgroup, 16, 16, gl_MatrixUseA> left;
    coopmat<float16_t, gl_ScopeSubgroup, 16, 8, gl_MatrixUseB> right;
    coopmat<float, gl_ScopeSubgroup, 16, 8, gl_MatrixUseAccumulator> total;
    UNROLL(i, 4) {
        total[i] = sums[i];
        left[i] = unpackFloat2x16(upper_row[i / 2])[i % 2];
        left[i + 4] = unpackFloat2x16(lower_row[i / 2])[i % 2];
        right[i] = unpackFloat2x16(column[i / 2])[i % 2];
    }
    total = coopMatMulAdd(left, right, total);
    return vec4(total[0], total[1], total[2], total[3]);
}

#else
// The same through shared memory, so that tests can run these kernels on any device.

shared uvec4 emulated_left[WORKGROUP];
shared uvec2 emulated_right[WORKGROUP];

vec4 widened(uvec2 halves) { return vec4(unpackHalf2x16(halves.x), unpackHalf2x16(halves.y)); }

vec4 multiply_add(uvec2 upper_row, uvec2 lower_row, uvec2 column, vec4 sums) {
    barrier();
    emulated_left[THREAD] = uvec4(upper_row, lower_row);
    emulated_right[THREAD] = column;
    barrier();
    [[dont_unroll]] for (uint t = 0; t < 4; t++) {
        const uvec4 left = emulated_left[THREAD / 4 * 4 + t];
        const uint right = THREAD / 32 * 32 + THREAD % 4 * 8 + t;
        const mat2x4 rows = mat2x4(widened(left.xy), widened(left.zw));
        sums += vec4(widened(emulated_right[right]) * rows, widened(emulated_right[right + 4]) * rows).xzyw;
    }
    return sums;
}
#endif

uvec2 half_of(uvec4 words, uint which) { return which == 0 ? words.xy : words.zw; }
