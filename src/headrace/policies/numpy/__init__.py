"""The shipped policies that need NumPy alone, and the distributions that all shipped policies share."""
