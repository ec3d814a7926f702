"""What training minimizes. A loss uses only the methods of tensors, and so imports no torch."""
