# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: Intel(R) Arc(tm) B580 Graphics (BMG G21)
vendor_id: 0x8086
device_id: 0xe20b
device_type: discrete
driver_id: 6
driver_name: Intel open-source Mesa driver
heaps: [{size: 12884901888, device_local: true}]
max_allocation: 4294967296
shared_memory: 49152
subgroup_size: 32
min_subgroup_size: 16
max_subgroup_size: 32
subgroup_size_control: true
subgroup_arithmetic: true
fp16: true
bf16: true
int_dot: true
int_dot_mixed: true
int_dot_supported: true
matrix_shapes: [8x16x16]
