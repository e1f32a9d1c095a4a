"""The pytest entry point of an editable install that was made before the plugin moved to `pytest_plugin`."""

pytest_plugins = ["torchblame.pytest_plugin"]
