// Cooperative matrices whose element order nothing depends on: they are only loaded, multiplied and stored.
// A team shares a matrix: a subgroup, or with WORKGROUP_SCOPE (coopmat2) the whole workgroup.
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require

#ifdef WORKGROUP_SCOPE
#extension GL_NV_cooperative_matrix2 : require
#define SCOPE gl_ScopeWorkgroup
#define TEAM 0u
#define TEAM_LANE THREAD
#define TEAM_SIZE WORKGROUP
#else
#extension GL_KHR_shader_subgroup_basic : require
#define SCOPE gl_ScopeSubgroup
#define TEAM gl_SubgroupID
#define TEAM_LANE gl_SubgroupInvocationID
layout(constant_id = 6) const uint SUBGROUP_SIZE = 32;
#define TEAM_SIZE SUBGROUP_SIZE
#endif

layout(constant_id = 7) const uint MATRIX_M = 16;
layout(constant_id = 8) const uint MATRIX_N = 16;
layout(constant_id = 9) const uint MATRIX_K = 16;

const uint TEAMS = WORKGROUP / TEAM_SIZE;

#define Left coopmat<float16_t, SCOPE, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define Right coopmat<float16_t, SCOPE, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define Sums coopmat<float, SCOPE, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor

#ifdef ON_CPU
// A CPU emulates each product in so much code that unrolled loops of them take minutes to compile, so a zero that
// the compiler cannot see hides their length. Its lanes are one vector, and any barrier stops the whole workgroup.
#define EACH_MATRIX(index, count) for (uint index = 0; index < (count) + (gl_NumWorkGroups.z >> 31); index++)
void team_barrier() { memoryBarrier(SCOPE, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease); }
#else
#define EACH_MATRIX UNROLL
void team_barrier() { controlBarrier(SCOPE, SCOPE, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease); }
#endif
