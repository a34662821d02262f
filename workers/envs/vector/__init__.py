"""Steps envs that move together, in any of Gymnasium's autoreset modes."""
