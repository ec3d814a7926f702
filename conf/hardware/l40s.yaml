# NVIDIA L40S, eight to a node on PCIe 4, with error correction on. The peaks are the data sheet's.
# The efficiencies and the host are estimates, and have not been checked against measurements.
kind: l40s
device: cuda
gpu_name: L40S
memory_gib: 45
peak_tflops: 362
fp32_tflops: 91.6
memory_gb_per_s: 864
devices_per_node: 8
intra_node_gb_per_s: 32
inter_node_gb_per_s: 6.25
matmul_efficiency: 0.65
attention_efficiency: 0.45
bandwidth_efficiency: 0.8
kernel_us: 5
message_us: 20
host_memory_gib: 1024
host_gb_per_s: 25
