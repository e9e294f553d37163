# Compiled from published driver reports and specifications, not saved from the device. Memory sizes are nominal.
version: 1
name: Apple M2 Ultra
vendor_id: 0x106b
device_id: 0x0000  # changes with the version of macOS
device_type: integrated
driver_id: 14
driver_name: MoltenVK
platform: darwin
heaps: [{size: 68719476736, device_local: true}]
max_allocation: 34359738368
shared_memory: 32768
subgroup_size: 32
min_subgroup_size: 4
max_subgroup_size: 32
subgroup_size_control: false
subgroup_arithmetic: true
fp16: true
bf16: false
int_dot: false
int_dot_mixed: false
int_dot_supported: true
matrix_shapes: []
