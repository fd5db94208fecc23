<?xml version="1.0" encoding="UTF-8"?>
<!DOCTYPE topology SYSTEM "hwloc2.dtd">
<topology version="2.0">
<object type="Machine" cpuset="0x000000ff" allowed_cpuset="0x000000fe">
<object type="Package" cpuset="0x0000000f"><object type="NUMANode" os_index="0" cpuset="0x0000000f"/>
<object type="L3Cache" depth="3" cpuset="0x0000000f"><object type="Core" cpuset="0x3"/><object type="Core" cpuset="0xc"/></object>
<object type="PCIDev" pci_busid="0000:c1:00.0" pci_type="0380 [1002:7408]"><object type="OSDev" name="rsmi0"/></object>
</object>
<object type="Package" cpuset="0x000000f0"><object type="NUMANode" os_index="1" cpuset="0x000000f0"/>
<object type="PCIDev" pci_busid="0000:d1:00.0" pci_type="0380 [1002:7408]"/>
<object type="PCIDev" pci_busid="0000:d5:00.0" pci_type="0207 [15b3:101b]"><object type="OSDev" name="mlx5_0" osdev_type="3"/></object>
</object>
</object>
</topology>
