"""Internal. A schedule as boxes and arrows, for the page and for DOT and SVG files."""
