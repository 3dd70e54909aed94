"""The vLLM plug-in. `vllm_plugin.py` imports it, if the switch is set."""
