from transcribing import transcribed  # noqa: F401
