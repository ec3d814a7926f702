# One rank of a CPU host. Training measures the units, so these rates mostly price the transfers.
kind: cpu
device: cpu
fp32_tflops: 0.1
memory_gb_per_s: 10
devices_per_node: 64
intra_node_gb_per_s: 1.5
inter_node_gb_per_s: 1.0
matmul_efficiency: 0.8
attention_efficiency: 0.4
bandwidth_efficiency: 0.8
kernel_us: 15
message_us: 150
host_gb_per_s: 5
