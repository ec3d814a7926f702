# NVIDIA RTX PRO 6000 Blackwell, four to a workstation on PCIe 5. The peaks are the data sheet's for
# the Workstation Edition; the Max-Q and Server editions are slower. The efficiencies and the host
# are estimates, and have not been checked against measurements.
kind: rtx_pro_6000
device: cuda
gpu_name: RTX PRO 6000
memory_gib: 95
peak_tflops: 503.8
fp32_tflops: 125
memory_gb_per_s: 1792
devices_per_node: 4
intra_node_gb_per_s: 64
inter_node_gb_per_s: 1.25
matmul_efficiency: 0.8
attention_efficiency: 0.5
bandwidth_efficiency: 0.8
kernel_us: 5
message_us: 20
host_memory_gib: 512
host_gb_per_s: 50
