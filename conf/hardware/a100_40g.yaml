# NVIDIA A100 SXM 40 GB, eight to a node. The peaks are the data sheet's, and the efficiencies are
# those of a100_80g.
kind: a100_40g
device: cuda
gpu_name: A100-SXM4-40GB
memory_gib: 40
peak_tflops: 312
fp32_tflops: 19.5
memory_gb_per_s: 1555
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
