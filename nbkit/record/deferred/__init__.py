"""Graph mode: tensors with no contents, and computing them on demand."""
