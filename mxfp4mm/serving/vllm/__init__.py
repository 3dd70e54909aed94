"""The vLLM plug-in. Only `plugin.py` is imported without the switch."""
