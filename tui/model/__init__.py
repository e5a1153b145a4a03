"""What is shown, before it is laid out. The browser and the report share it."""
