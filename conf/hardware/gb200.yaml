# NVIDIA GB200, four to a node of an NVL72 rack, whose nodes are joined by NVLink. For more than one
# rack, set inter_node_gb_per_s to 50. The peaks are the data sheet's, the efficiencies are those of
# b200, and the host is an estimate.
kind: gb200
device: cuda
gpu_name: NVIDIA GB200
memory_gib: 185
peak_tflops: 2500
fp32_tflops: 90
memory_gb_per_s: 8000
devices_per_node: 4
intra_node_gb_per_s: 900
inter_node_gb_per_s: 900
matmul_efficiency: 0.52
attention_efficiency: 0.17
bandwidth_efficiency: 0.67
kernel_us: 5
message_us: 24
hop_us: 8.6
host_memory_gib: 880
host_gb_per_s: 150
