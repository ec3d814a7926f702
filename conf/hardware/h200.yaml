# NVIDIA H200 SXM, eight to a node. The peaks are the data sheet's, and the efficiencies are the
# estimates of h100.
kind: h200
device: cuda
gpu_name: NVIDIA H200
memory_gib: 140
peak_tflops: 989
fp32_tflops: 67
memory_gb_per_s: 4800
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
