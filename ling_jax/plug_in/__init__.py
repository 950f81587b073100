"""Exports KDA as a plug-in for vllm-ascend. `template` holds the package that users install."""
