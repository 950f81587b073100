"""Runs Executables on Ascend cards, through Huawei's Ascend Computing Language (ACL) library."""
