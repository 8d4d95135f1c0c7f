"""The steps of CM3T: plug-ins on a frozen Video Swin."""
