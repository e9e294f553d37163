# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: Intel(R) Arc(tm) A770 Graphics (DG2)
vendor_id: 0x8086
device_id: 0x56a0
device_type: discrete
driver_id: 6
driver_name: Intel open-source Mesa driver
heaps: [{size: 17179869184, device_local: true}]
max_allocation: 4294967296
shared_memory: 65536
subgroup_size: 32
min_subgroup_size: 8
max_subgroup_size: 32
subgroup_size_control: true
subgroup_arithmetic: true
fp16: true
bf16: false
int_dot: true
int_dot_mixed: true
int_dot_supported: true
matrix_shapes: [8x8x16]
