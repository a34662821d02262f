"""What a learner needs beside its batches: V-trace, GAE and tensors."""
