# Saved from the device with `pumice devices --save`.
version: 1
name: NVIDIA H100 80GB HBM3
vendor_id: 0x10de
device_id: 0x2330
device_type: discrete
driver_id: 4
driver_name: NVIDIA
driver_version: 580.178.04
platform: linux
heaps:
- {size: 85520809984, device_local: true}
- {size: 101346296832, device_local: false}
max_allocation: 4292870144
max_workgroup: 1024
shared_memory: 49152
cores: 132
waves_per_core: 64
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
