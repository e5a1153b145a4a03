"""The five screens of the browser."""
