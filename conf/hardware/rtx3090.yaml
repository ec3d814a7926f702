# NVIDIA GeForce RTX 3090, four to a workstation. The peaks are the data sheet's, with fp32
# accumulation. Transfers pass through the host, so they get half of PCIe 4. The efficiencies and
# the host are estimates, and have not been checked against measurements.
kind: rtx3090
device: cuda
gpu_name: RTX 3090
memory_gib: 24
peak_tflops: 71
fp32_tflops: 35.6
memory_gb_per_s: 936
devices_per_node: 4
intra_node_gb_per_s: 16
inter_node_gb_per_s: 1.25
matmul_efficiency: 0.88
attention_efficiency: 0.6
bandwidth_efficiency: 0.8
kernel_us: 5
message_us: 20
host_memory_gib: 128
host_gb_per_s: 25
