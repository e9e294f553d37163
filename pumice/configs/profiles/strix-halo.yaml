# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: Radeon 8060S Graphics (RADV GFX1151)
vendor_id: 0x1002
device_id: 0x1586
device_type: integrated
driver_id: 3
driver_name: radv
heaps: [{size: 85899345920, device_local: true}, {size: 42949672960, device_local: false}]
max_allocation: 4294967292
shared_memory: 65536
cores: 40
waves_per_core: 16
subgroup_size: 64
min_subgroup_size: 32
max_subgroup_size: 64
subgroup_size_control: true
subgroup_arithmetic: true
fp16: true
bf16: false
int_dot: true
int_dot_mixed: true
int_dot_supported: true
matrix_shapes: [16x16x16]
