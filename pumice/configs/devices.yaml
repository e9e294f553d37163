# How devices are told apart. Rules refer to these names with `vendor`, `driver` and `class`.
version: 1

vendors:  # PCI or Khronos vendor id
  amd: 0x1002
  nvidia: 0x10de
  intel: 0x8086
  apple: 0x106b
  qualcomm: 0x5143
  arm: 0x13b5
  mesa: 0x10005

drivers:  # VkDriverId
  amd-proprietary: 1
  amdvlk: 2
  radv: 3
  nvidia: 4
  intel-windows: 5
  anv: 6
  qualcomm: 8
  lavapipe: 13
  moltenvk: 14
  turnip: 18
  dozen: 23
  nvk: 24
  honeykrisp: 26
  kosmickrisp: 28

# The first match wins. Names of GPUs change between driver releases, so none is used here.
classes:
  software:
    when: {device_type: software}
  gcn:
    when: {vendor: amd, min_subgroup_size: 64, max_subgroup_size: 64}
  rdna3.5:  # Strix Halo, Strix Point, Krackan, Krackan 2. By capabilities alone these look like RDNA3, as RDNA4 does.
    when: {vendor: amd, device_id: [0x1586, 0x150e, 0x1114, 0x1902]}
  rdna4:  # Navi 48, Navi 44
    when: {vendor: amd, device_id: [0x7550, 0x7551, 0x7590]}
  rdna1:
    when: {vendor: amd, min_subgroup_size: 32, max_subgroup_size: 64, waves_per_core: 20}
  rdna3:
    when: {vendor: amd, min_subgroup_size: 32, max_subgroup_size: 64, int_dot_mixed: true}
  rdna2:
    when: {vendor: amd, min_subgroup_size: 32, max_subgroup_size: 64}
  xe2:  # and Xe3
    when: {vendor: intel, min_subgroup_size: 16}
  xe1:
    when: {vendor: intel, min_subgroup_size: 8, int_dot: true}
  pre-turing:
    when: {vendor: nvidia}
    unless: [{matrix_shape: [16x16x16, 16x8x16, 16x8x8]}, {waves_per_core: 32}]
  turing:
    when: {vendor: nvidia, waves_per_core: 32}
  ampere-or-later:
    when: {vendor: nvidia}
  apple-silicon:
    when: {vendor: apple}
  other: {}

# Core counts, which decide how far K is split, where the driver gives none.
cores:
  - {cores: 6, when: {vendor: intel, device_id: 0x56a6}}
  - {cores: 8, when: {vendor: intel, device_id: [0x5693, 0x56a5, 0x56b1]}}
  - {cores: 12, when: {vendor: intel, device_id: [0x5697, 0xb080]}}
  - {cores: 16, when: {vendor: intel, device_id: [0x5692, 0x56b3, 0xe212]}}
  - {cores: 18, when: {vendor: intel, device_id: 0xe20c}}
  - {cores: 20, when: {vendor: intel, device_id: [0xe20b, 0xe211]}}
  - {cores: 24, when: {vendor: intel, device_id: 0x56a2}}
  - {cores: 28, when: {vendor: intel, device_id: [0x5691, 0x56a1]}}
  - {cores: 32, when: {vendor: intel, device_id: [0x56a0, 0x5690]}}
