"""Pictures, the HTML page and the terminal's displays. No other package imports Matplotlib."""
