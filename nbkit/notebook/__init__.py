"""Magics, display and widgets: the only place that imports IPython."""
