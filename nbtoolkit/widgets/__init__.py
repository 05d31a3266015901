"""Everything that imports ipywidgets or draws. Core widgets only, so that it works on ipywidgets 7.7 and 8."""
