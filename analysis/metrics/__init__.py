"""What a comparison measures: sums, the figures made of them, and the table of rollouts."""
