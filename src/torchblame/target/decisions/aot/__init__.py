"""The decisions of AOTAutograd."""
