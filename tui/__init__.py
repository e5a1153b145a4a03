"""The Textual browser and the HTML report."""
