"""The SGLang plug-in. Only `plugin.py` may be imported without SGLang."""
