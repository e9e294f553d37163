# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: AMD Radeon RX 7900 XTX (RADV NAVI31)
vendor_id: 0x1002
device_id: 0x744c
device_type: discrete
driver_id: 3
driver_name: radv
heaps: [{size: 25769803776, device_local: true}]
max_allocation: 4294967292
shared_memory: 65536
cores: 96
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
