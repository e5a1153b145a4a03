"""The parts that panes are made of, and the functions that draw them."""
