"""The attentions that are cheaper than the exact one."""
