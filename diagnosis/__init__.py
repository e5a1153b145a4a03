"""Names the cause of a divergence, and proves it by bisection."""
