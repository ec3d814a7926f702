# NVIDIA H100 SXM, eight to a node. The peaks are the data sheet's. The efficiencies are estimates
# and have not been checked against measurements.
kind: h100
device: cuda
gpu_name: H100 80GB HBM3
memory_gib: 80
peak_tflops: 989
fp32_tflops: 67
memory_gb_per_s: 3350
devices_per_node: 8
intra_node_gb_per_s: 450
inter_node_gb_per_s: 50
matmul_efficiency: 0.78
attention_efficiency: 0.35
bandwidth_efficiency: 0.8
kernel_us: 5
message_us: 20
host_memory_gib: 2048
host_gb_per_s: 50
