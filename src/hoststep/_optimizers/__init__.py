"""One file for each optimizer: its docstring, its signature and its rule."""
