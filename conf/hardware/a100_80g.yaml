# NVIDIA A100 80 GB, eight to a node. docs/benchmarks.md compares it with published steps.
kind: a100_80g
device: cuda
gpu_name: A100-SXM4-80GB
memory_gib: 80
peak_tflops: 312
fp32_tflops: 19.5
memory_gb_per_s: 2048
devices_per_node: 8
intra_node_gb_per_s: 300
inter_node_gb_per_s: 25
matmul_efficiency: 0.88
attention_efficiency: 0.6
bandwidth_efficiency: 0.8
kernel_us: 5
message_us: 20
host_memory_gib: 1024
host_gb_per_s: 25
