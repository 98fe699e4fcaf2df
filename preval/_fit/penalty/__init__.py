"""Select each target's ridge penalty by held-out log-loss."""
