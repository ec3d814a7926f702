# NVIDIA B200, eight to an HGX node. The peaks are the data sheet's. The efficiencies and latencies
# follow the timings of single products and collectives in MooreThreads/SimuMax, where products
# reach 0.48 of the peak with their memory traffic. That of attention and the host are estimates.
kind: b200
device: cuda
gpu_name: NVIDIA B200
memory_gib: 179
peak_tflops: 2250
fp32_tflops: 80
memory_gb_per_s: 8000
devices_per_node: 8
intra_node_gb_per_s: 900
inter_node_gb_per_s: 50
matmul_efficiency: 0.52
attention_efficiency: 0.17
bandwidth_efficiency: 0.67
kernel_us: 5
message_us: 24
hop_us: 8.6
host_memory_gib: 2048
host_gb_per_s: 50
