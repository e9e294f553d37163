# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: AMD Radeon RX 470 Graphics (RADV POLARIS10)
vendor_id: 0x1002
device_id: 0x67df
device_type: discrete
driver_id: 3
driver_name: radv
heaps: [{size: 4294967296, device_local: true}]
max_allocation: 4294967292
shared_memory: 65536
cores: 32
waves_per_core: 8
subgroup_size: 64
min_subgroup_size: 64
max_subgroup_size: 64
subgroup_size_control: false
subgroup_arithmetic: true
fp16: false
bf16: false
int_dot: false
int_dot_mixed: false
int_dot_supported: true
matrix_shapes: []
