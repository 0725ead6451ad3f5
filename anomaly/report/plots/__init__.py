"""The report's plots. Each function returns its panels, and is called under `style.STYLE`."""
