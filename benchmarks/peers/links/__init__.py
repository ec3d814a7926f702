"""The workload `slow_link`: two hosts made of network namespaces, and the link between them."""
