"""The five panes of the browser, and its help."""
