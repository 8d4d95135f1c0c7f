"""A trained CM3T model: one branch, a Video Swin with plug-ins and side modalities."""
