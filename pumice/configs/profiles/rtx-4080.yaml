# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: NVIDIA GeForce RTX 4080
vendor_id: 0x10de
device_id: 0x2704
device_type: discrete
driver_id: 4
driver_name: NVIDIA
heaps: [{size: 17179869184, device_local: true}]
max_allocation: 4292870144
shared_memory: 49152
cores: 76
waves_per_core: 48
subgroup_size: 32
min_subgroup_size: 32
max_subgroup_size: 32
subgroup_size_control: true
subgroup_arithmetic: true
fp16: true
bf16: true
int_dot: true
int_dot_mixed: true
int_dot_supported: true
matrix_shapes: [16x16x16, 16x8x16, 16x8x8]
coopmat2: true
fragment_order: true
