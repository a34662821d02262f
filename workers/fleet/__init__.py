"""In the learner's process: who the workers are; starting, replacing and calling them; evaluation."""
