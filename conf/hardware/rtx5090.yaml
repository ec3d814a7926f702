# NVIDIA GeForce RTX 5090, two to a workstation. The peaks are the data sheet's, with fp32
# accumulation. Transfers pass through the host, so they get half of PCIe 5. The efficiencies and
# the host are estimates, and have not been checked against measurements.
kind: rtx5090
device: cuda
gpu_name: RTX 5090
memory_gib: 31.8
peak_tflops: 209.5
fp32_tflops: 105
memory_gb_per_s: 1792
devices_per_node: 2
intra_node_gb_per_s: 32
inter_node_gb_per_s: 1.25
matmul_efficiency: 0.88
attention_efficiency: 0.6
bandwidth_efficiency: 0.8
kernel_us: 5
message_us: 20
host_memory_gib: 128
host_gb_per_s: 50
