# NVIDIA GeForce RTX 4090, four to a workstation. The peaks are the data sheet's, with fp32
# accumulation. Transfers pass through the host, so they get half of PCIe 4. The efficiencies and
# the host are estimates, and have not been checked against measurements.
kind: rtx4090
device: cuda
gpu_name: RTX 4090
memory_gib: 24
peak_tflops: 165
fp32_tflops: 82.6
memory_gb_per_s: 1008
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
