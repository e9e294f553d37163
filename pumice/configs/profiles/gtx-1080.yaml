# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: NVIDIA GeForce GTX 1080
vendor_id: 0x10de
device_id: 0x1b80
device_type: discrete
driver_id: 4
driver_name: NVIDIA
heaps: [{size: 8589934592, device_local: true}]
max_allocation: 4292870144
shared_memory: 49152
cores: 20
waves_per_core: 64
subgroup_size: 32
min_subgroup_size: 32
max_subgroup_size: 32
subgroup_size_control: true
subgroup_arithmetic: true
fp16: false
bf16: false
int_dot: true
int_dot_mixed: true
int_dot_supported: true
matrix_shapes: []
