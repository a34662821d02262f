"""What a learner needs beside its batches: V-trace and tensors."""
