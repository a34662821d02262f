"""What is particular to files that RLlib, or any other program, wrote."""
