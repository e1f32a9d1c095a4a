"""The backend entry point of an editable install that was made before the backend moved to `target.crossref`."""

from torchblame.target.crossref.backend import torchblame_crossref as torchblame_crossref
